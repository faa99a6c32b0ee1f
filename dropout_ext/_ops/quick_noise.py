"""The noise operator's commonest call, with the fewest steps: unkeyed and plain.

On a small tensor, and on most tensors on a GPU, a call takes as long as its Python does. This entry remembers how it
served each kind of tensor, and gives the same mask and gradient as the general one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, empty_like, is_grad_enabled, is_inference_mode_enabled
from torch.autograd.graph import increment_version

from .._core.checks import DTYPES, check_storage
from .._core.keys import Key, draw_key
from .._core.layout import Dims, Walk, layout_of, walk_for
from .._core.noise_kinds import gradient_kind, noise_of
from .._core.torch_private import is_plain, nothing_is_watching, one_level_function, recogniser_of
from ..backends import forced, kernel_for
from .noise import NOISE, laid_out_for

# For the rank of a tensor, the dimensions along which its mask repeats. None leaves that rank to the general entry.
SharedDims = Callable[[int], Dims | None]

_MOST_CALLS = 4096
_MOST_VARIANTS = 8  # of dtype, strides and so on, for one shape


def no_dims(rank: int) -> Dims:
    return ()


def dims_from(first: int) -> SharedDims:
    return lambda rank: tuple(range(first, rank)) if rank >= first else None


class _Launch:
    """The launch for one kind of tensor. Its `run` is None if there is no kernel for that."""

    __slots__ = ("backward", "options", "overwrite", "run", "suits")

    def __init__(self, x: Tensor, kind: str, p: float, walk: Walk) -> None:
        self.suits, self.options = recogniser_of(x), (kind, p, *walk)
        self.backward: _Launch = self  # the launch for the last gradient, once one has come
        self.run: Any = None
        self.overwrite: Callable[[Tensor, Key], None] | None = None  # for a dense tensor
        kernel, layout, noise = kernel_for("noise", x.device), layout_of(x.shape, *walk), noise_of(kind, p)
        if kernel is None or (geometry := layout.geometry) is None:
            return
        run: Callable[..., None] = kernel.run

        def on_dense(x: Tensor, key: Key) -> Tensor:
            run(x, out := empty_like(x), key, noise, geometry, None)
            return out

        def on_strided(x: Tensor, key: Key) -> Tensor:
            out = x.new_empty_strided(x.shape, layout.strides)
            run(laid_out_for(kernel, x, layout), out, key, noise, geometry, None)
            return out

        self.run = on_strided
        if x.stride() == layout.strides:
            self.run, self.overwrite = on_dense, lambda x, key: run(x, x, key, noise, geometry, None)


def _forward(ctx: Any, x: Tensor, call: tuple[_Launch, Key]) -> Tensor:
    ctx.call = launch, key = call
    return launch.run(x, key)


def _mark_overwritten(ctx: Any, x: Tensor, call: tuple[_Launch, Key]) -> Tensor:
    ctx.call = call
    ctx.mark_dirty(x)
    return x


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
    launch, key = ctx.call
    if nothing_is_watching() and not (forced or is_grad_enabled()):
        if (known := launch.backward) is not launch and known.suits(grad_out):
            return known.run(grad_out, key), None
        if is_plain(grad_out):
            kind, p, *walk = launch.options
            launch.backward = _Launch(grad_out, gradient_kind(kind), p, Walk(*walk))  # type: ignore[arg-type]
    return *NOISE.vjp(None, None, (grad_out,), key, *launch.options), None


_record = one_level_function("DropoutExtNoise", forward=_forward, backward=_backward)
_record_in_place = one_level_function("DropoutExtNoiseInPlace", forward=_mark_overwritten, backward=_backward)
_launches: dict[tuple, list[_Launch]] = {}


def _new_launch(x: Tensor, kind: str, p: float, shared: SharedDims) -> _Launch | None:
    """None if the call needs the general entry, which also says what is wrong with bad arguments."""
    if not (is_plain(x) and x.dtype in DTYPES and x.numel() and 0 < p < 1 and gradient_kind(kind)):
        return None
    if (dims := shared(x.dim())) is None:
        return None
    launch = _Launch(x, kind, p, walk_for(x.shape, x.stride(), dims, False, False, False)[0])
    if launch.run is None:
        return None
    if len(_launches) >= _MOST_CALLS:
        _launches.clear()
    call = x.shape, kind, p, shared
    _launches[call] = [launch, *_launches.get(call, ())][:_MOST_VARIANTS]
    return launch


def _in_place(x: Tensor, launch: _Launch) -> Tensor | None:
    if x.is_inference() and not is_inference_mode_enabled():
        return None
    is_tracked = x.requires_grad and is_grad_enabled()
    if launch.overwrite is None:
        key = draw_key(x, None)
        return x.copy_(_record(x, (launch, key)) if is_tracked else launch.run(x, key))
    check_storage(x)
    key = draw_key(x, None)
    # The kernel runs afterwards, so that autograd can refuse while the data is whole.
    if is_tracked:
        _record_in_place(x, (launch, key))
    else:
        increment_version(x)
    launch.overwrite(x, key)
    return x


def quick_noise(x: Any, kind: str, p: Any, shared: SharedDims, inplace: bool = False) -> Tensor | None:
    """Noise on ``x``, or None if this entry cannot take the call. It needs no checks before it."""
    if not nothing_is_watching() or type(x) is not Tensor or type(p) is not float or forced or x.is_nested:
        return None
    launch: _Launch | None
    for launch in _launches.get((x.shape, kind, p, shared), ()):
        if launch.suits(x):
            break
    else:
        if (launch := _new_launch(x, kind, p, shared)) is None:
            return None
    if inplace:
        return _in_place(x, launch)
    if x.requires_grad and is_grad_enabled():
        return _record(x, (launch, draw_key(x, None)))
    return launch.run(x, draw_key(x, None))
