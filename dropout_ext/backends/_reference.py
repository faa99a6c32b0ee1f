"""Plain PyTorch: the readable specification, the tests' oracle, and the path for other devices."""

import torch
from torch import Tensor

from .. import _stream
from .._activations import activate, activate_backward
from .._keys import Key
from .._layout import Geometry
from .._noise import Noise
from ._interface import Fusion


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def apply_values(x: Tensor, z: Tensor, noise: Noise) -> Tensor:
    """The affine map for noise values that broadcast against ``x``, in float32 or wider."""
    x = _wide(x)
    z = z.to(x.dtype)
    return torch.addcmul(noise.shift + noise.shift_z * z, x, noise.gain + noise.gain_z * z)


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
