"""Keys: making, deriving, checking and drawing them."""

import operator
import threading

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from . import _stream
from ._plain import is_plain

# What a launch takes: a tensor of shape (2,) or (samples, 2), or the two words themselves as signed integers.
Key = Tensor | list[int]

# Inductor computes high - low in int64, so drawn words have 62 bits.
_WORD_BOUND = 2**62
_WORD_MASK = _WORD_BOUND - 1


def signed(word: int) -> int:
    """The low 64 bits, as an int64 holds them."""
    return (word + 2**63) % 2**64 - 2**63


def _checked_integer(name: str, value: int, bits: int) -> int:
    try:
        # A symbolic integer counts as an int, and `index` would pin it to one value.
        value = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} has to be an integer, but got {value!r}") from None
    if not 0 <= value < 2**bits:
        raise ValueError(f"{name} has to be in [0, 2**{bits}), but got {value}")
    return value


def make_key(seed: int, offset: int = 0, *, device: torch.device | str | None = None) -> Tensor:
    """The key for two unsigned 64-bit words: an int64 tensor of shape (2,).

    A key fixes the noise on every backend, dtype, layout and thread count. A key on the CPU serves tensors
    on any device; a captured CUDA graph rereads only a key that lives on the GPU.
    """
    words = [signed(_checked_integer("seed", seed, 64)), signed(_checked_integer("offset", offset, 64))]
    return torch.tensor(words, dtype=torch.int64, device=device)


def check_key(key: Tensor) -> None:
    if not isinstance(key, Tensor):
        raise TypeError(f"key has to be a tensor from make_key, but got {type(key).__name__}")
    if key.dtype != torch.int64 or key.shape != (2,):
        raise ValueError(
            f"key has to be an int64 tensor of shape (2,), but got {key.dtype} of shape {tuple(key.shape)}"
        )


def check_source(key: Tensor | None, generator: Generator | None) -> None:
    if key is not None:
        check_key(key)
        if generator is not None:
            raise ValueError("pass key or generator, not both")
    elif generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator has to be a torch.Generator, but got {type(generator).__name__}")


def fold_in(key: Tensor, n: int | Tensor) -> Tensor:
    """An independent key for site, batch or step ``n``, an integer in [0, 2**63) or an int64 scalar tensor."""
    check_key(key)
    if isinstance(n, Tensor):
        if n.dtype != torch.int64 or n.dim() != 0:
            raise ValueError(f"n has to be an int64 scalar, but got {n.dtype} of shape {tuple(n.shape)}")
        return torch.ops.dropout_ext.fold_in(key, n.to(key.device))
    n = _checked_integer("n", n, 63)
    if is_plain(key) and key.is_cpu:
        seed, offset = key.tolist()
        return make_key(*_stream.folded(seed, offset, n), device=key.device)
    return torch.ops.dropout_ext.fold_in(key, key.new_full((), n))


def draw_key_tensor(device: torch.device, generator: Generator | None = None) -> Tensor:
    """A fresh key from an op that compilers, ``vmap``, ``checkpoint`` and CUDA graphs all understand."""
    if generator is None and is_compiling():  # the overload with a generator has no lowering
        return torch.randint(_WORD_BOUND, (2,), device=device)
    return torch.randint(_WORD_BOUND, (2,), device=device, generator=generator)


class _Scratch(threading.local):
    @torch.inference_mode(False)
    def __init__(self) -> None:
        words = memoryview(bytearray(16)).cast("q")
        self.draw_and_words = torch.frombuffer(words, dtype=torch.int64).random_, words


_scratch = _Scratch()
_offset_lock = threading.Lock()


def reserve_key(generator: Generator, samples: int) -> list[int]:
    """A key from a CUDA generator, with no launch. It counts words, four to one step of our offset."""
    if hasattr(generator, "philox_state"):  # torch 2.14; atomic against PyTorch's own kernels too
        seed, offset, _ = generator.philox_state(4 * samples)
        return [int(seed), int(offset) % 2**64 // 4]
    with _offset_lock:
        words = generator.get_offset()
        generator.set_offset(words + 4 * samples)
    return [signed(generator.initial_seed()), words // 4]


def plain_key(x: Tensor, key: Tensor | None, generator: Generator | None, samples: int = 1) -> Key:
    """The key for a plain call: by value wherever that needs no device sync."""
    if key is not None:
        return key.tolist() if key.is_cpu else key
    if x.is_cpu:
        # The same numbers as draw_key_tensor, without its allocation or any argument to parse.
        draw, words = _scratch.draw_and_words
        if generator is None:
            draw()
        else:
            draw(generator=generator)
        return [words[0] & _WORD_MASK, words[1] & _WORD_MASK]
    if torch.cuda.is_current_stream_capturing() or (generator and generator.device.type != "cuda"):
        return draw_key_tensor(x.device, generator)
    return reserve_key(generator or torch.cuda.default_generators[x.get_device()], samples)
