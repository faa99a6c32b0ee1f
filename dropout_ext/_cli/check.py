"""``python -m dropout_ext check``: every backend that runs here against the reference, and then our features."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from .. import backends
from .. import functional as DF
from .._core.checks import DTYPES
from .._core.keys import make_key
from .check_features import FEATURES
from .info import devices


def _dropconnect(x: Tensor, key: Tensor, per_example: bool) -> Tensor:
    """The rows, the weight and the bias all come from x, so its gradient covers all three."""
    rows = x[0, 0] / 4
    return DF.dropconnect_linear(rows, x[1, 1] / 4, x[2, 2, :, 0], 0.5, per_example=per_example, key=key)


def _add_norm(x: Tensor, key: Tensor) -> Tensor:
    """The residual spreads each row, so that the norm magnifies no rounding."""
    residual = torch.linspace(-4, 4, x.shape[-1], dtype=x.dtype).to(x.device).expand(x.shape)
    return DF.dropout_add_norm(x, residual, x[0, 0, 0].detach(), x[0, 0, 1].detach(), 0.3, key=key)


_CHECKS: dict[str, Callable[..., Tensor]] = {
    "dropout": partial(DF.dropout, p=0.3),
    "in place": lambda x, key: DF.dropout(x.clone(), 0.3, inplace=True, key=key),
    "dropout2d": partial(DF.dropout2d, p=0.3),
    "alpha": partial(DF.alpha_dropout, p=0.3, training=True),
    "gaussian": partial(DF.gaussian_dropout, p=0.3),
    "uniform": partial(DF.uniform_dropout, p=0.3),
    "mc": partial(DF.mc_dropout, p=0.3, samples=3),
    "fused": lambda x, key: DF.fused_dropout(x, bias=x[0, 0, 0].detach(), activation="gelu", key=key),
    "add and norm": _add_norm,
    "dropconnect": lambda x, key: _dropconnect(x, key, per_example=True),
    "masked matmul": lambda x, key: _dropconnect(x, key, per_example=False),
}


def _inputs(dtype: torch.dtype) -> Iterator[Tensor]:
    """Ragged and whole packs; both mask shapes; enough for several threads."""
    generator = torch.Generator().manual_seed(0)
    yield torch.rand(3, 5, 7, 7, generator=generator).to(dtype)
    yield torch.rand(4, 8, 24, 32, generator=generator).to(dtype, memory_format=torch.channels_last)


def _outcome(check: Callable[..., Tensor], x: Tensor, backend: str, device: torch.device) -> list[Tensor]:
    x = x.to(device).detach().requires_grad_()
    with backends.use_backend(backend):
        out = check(x, key=make_key(2**63 + 1, 2**32 - 1))
        (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
    return [out.detach().cpu(), grad.cpu()]


def _mismatches(backend: str, device: torch.device) -> Iterator[str]:
    for name, check in _CHECKS.items():
        for dtype in DTYPES:
            if (backend, device.type, name, dtype) == ("triton", "cpu", "masked matmul", torch.bfloat16):
                continue  # Triton's interpreter multiplies bfloat16 matrices wrongly
            # Gaussian values are float32 in every dtype, and backends agree on them to rounding.
            tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
            for x in _inputs(dtype):
                wanted = _outcome(check, x, "reference", torch.device("cpu"))
                try:
                    torch.testing.assert_close(
                        _outcome(check, x, backend, device), wanted, rtol=tolerance, atol=tolerance
                    )
                except Exception as error:  # a kernel that fails to compile or launch is a finding too
                    yield f"{name}, {dtype}, shape {tuple(x.shape)}: {' '.join(str(error).split())}"


def _feature_faults(device: torch.device) -> Iterator[str]:
    for name, feature in FEATURES.items():
        try:
            with torch.random.fork_rng(range(torch.cuda.device_count())), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`torch.jit.script`")  # which PyTorch's forward AD calls
                torch.manual_seed(0)
                feature(device)
        except Exception as error:
            yield f"{name}: {' '.join(repr(error).split())}"


def check() -> bool:
    """Prints a line for each backend and each mismatch, and returns whether there were none."""
    outcomes = []

    def show(subject: str, names: Iterable[str], found: Iterable[str]) -> None:
        outcomes.append(faults := list(found))
        print(f"{subject}: {'FAILED' if faults else 'ok'} ({', '.join(names)})", *faults, sep="\n  ")

    for device in devices():
        for backend in backends.NAMES:
            if backend != "reference" and not backends.why_unavailable(backend, device):
                show(f"{backend} on {device}", _CHECKS, _mismatches(backend, device))
        show(f"features on {device}", FEATURES, _feature_faults(device))
    return not any(outcomes)
