"""Plain PyTorch: the readable specification, the tests' oracle, and the path for other devices."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _stream
from .._activations import activate, activate_backward
from .._keys import Key
from .._layout import Geometry
from .._noise import BERNOULLI, Noise
from ._interface import Connections, Fusion, Gradients

# DropConnect's masks are made for a few rows at a time.
_MASK_ELEMENTS = 2**20


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def apply_values(x: Tensor, z: Tensor, noise: Noise) -> Tensor:
    """The affine map for noise values that broadcast against ``x``, in float32 or wider."""
    x = _wide(x)
    z = z.to(x.dtype)
    return torch.addcmul(noise.shift + noise.shift_z * z, x, noise.gain + noise.gain_z * z)


def _masks(call: Connections, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, and their masks of shape (rows, out, in + 1)."""
    key, width = torch.as_tensor(call.key, device=device), 8 * call.row_blocks
    per_row = call.out_features * width
    step = max(1, _MASK_ELEMENTS // max(1, per_row))
    for first in range(0, call.rows, step):
        rows = min(step, call.rows - first)
        z = _stream.noise_values(key, BERNOULLI, call.threshold, rows * per_row, first * per_row)
        yield slice(first, first + rows), z.view(rows, call.out_features, width)[..., : call.in_features + 1]


def _with_ones(x: Tensor) -> Tensor:
    return F.pad(_wide(x), (0, 1), value=1.0).unsqueeze(1)


class Reference:
    def noise(
        self,
        x: Tensor,
        out: Tensor,
        x_stride: int,
        key: Key,
        noise: Noise,
        geometry: Geometry,
        fusion: Fusion | None,
    ) -> None:
        samples, size, repeat, inner = geometry
        keys = torch.as_tensor(key, device=x.device)
        if keys.dim() == 1:
            keys = _stream.sample_keys(keys, samples)
        z = _stream.noise_values(keys, noise.distribution, noise.threshold, size // repeat)

        if fusion is None:
            slabs = x.as_strided((samples, size), (x_stride, 1)).view(samples, -1, repeat, inner)
            result = apply_values(slabs, z.view(samples, -1, 1, inner), noise)
        else:
            width = 1 if fusion.bias is None else len(fusion.bias)
            rows, bias, other = (
                None if part is None else _wide(part.as_strided((part.numel() // width, width), (width, 1)))
                for part in (x, fusion.bias, fusion.other)
            )
            assert rows is not None
            z = z.view_as(rows)
            if fusion.backward:
                assert other is not None
                assert fusion.activation is not None
                result = activate_backward(apply_values(other, z, noise), rows, bias, fusion.activation)
            else:
                result = apply_values(activate(rows, bias, fusion.activation), z, noise)
                result = result if other is None else result + other
        # Through .data, as a kernel would write: the caller does autograd's bookkeeping.
        out.data.as_strided((samples * size,), (1,)).copy_(result.flatten())

    def dropconnect(self, call: Connections) -> Tensor:
        x, weight, bias = call[:3]
        assert x is not None
        assert weight is not None
        weight = _wide(F.pad(weight, (0, 1)) if bias is None else torch.cat([weight, bias[:, None]], 1))
        out = x.new_empty(call.rows, call.out_features)
        for rows, mask in _masks(call, x.device):
            out[rows] = (mask * weight * _with_ones(x[rows])).sum(2) * call.gain
        return out

    def dropconnect_backward(self, call: Connections, grad_out: Tensor) -> Gradients:
        grads = _wide(grad_out).unsqueeze(2) * call.gain
        for_x = grad_out.new_empty(call.rows, call.in_features)
        sums = grads.new_zeros(call.out_features, call.in_features + 1)
        for rows, mask in _masks(call, grad_out.device):
            passed = mask * grads[rows]
            if call.weight is not None:
                for_x[rows] = (passed[..., :-1] * call.weight).sum(1)
            if call.x is not None:
                sums += (passed * _with_ones(call.x[rows])).sum(0)
        for_weight, for_bias = (
            None if call.x is None else part.to(grad_out.dtype, copy=True, memory_format=torch.contiguous_format)
            for part in (sums[:, :-1], sums[:, -1])
        )
        return None if call.weight is None else for_x, for_weight, for_bias
