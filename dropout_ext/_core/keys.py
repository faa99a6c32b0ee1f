"""Keys: making, checking and drawing them."""

import itertools
import operator
import secrets

import torch
from torch import Generator, Tensor

from .. import _entry
from . import torch_private
from .tracing import is_compiled, opaque_to_dynamo

# What a launch takes: a tensor of shape (2,) or (samples, 2), or the two words themselves as signed integers.
Key = Tensor | list[int]
# Where a call's noise comes from: a key, or the generator to draw one from. None is PyTorch's default generator.
Source = Key | Generator | None

# Every operator of ours is defined in this library.
library = torch.library.Library("dropout_ext", "DEF")

# Inductor computes high - low in int64, so drawn words have 62 bits.
_WORD_BOUND = 2**62


def signed(word: int) -> int:
    """The low 64 bits, as an int64 holds them."""
    return (word + 2**63) % 2**64 - 2**63


def checked_integer(name: str, value: int, bits: int) -> int:
    try:
        # A symbolic integer counts as an int, and `index` would pin it to one value.
        value = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} has to be an integer, but got {value!r}") from None
    if not 0 <= value < 2**bits:
        raise ValueError(f"{name} has to be in [0, 2**{bits}), but got {value}")
    return value


def make_key(seed: int, offset: int = 0, *, device: torch.device | str | None = None) -> Tensor:
    """A key, which fixes the noise of a call on every backend, dtype, layout and thread count.

    Args:
        seed: An integer in [0, 2**64).
        offset: Another such integer. Monte Carlo samples count up in it, so use `fold_in` to derive other keys.
        device: A key on the CPU serves tensors on any device. A CUDA graph rereads only a key on the GPU.

    Returns:
        An int64 tensor of shape (2,).

    Example:
        >>> key = dx.make_key(42)
        >>> assert torch.equal(DF.dropout(torch.ones(9), key=key), DF.dropout(torch.ones(9), key=key))
    """
    words = [signed(checked_integer("seed", seed, 64)), signed(checked_integer("offset", offset, 64))]
    return torch.tensor(words, dtype=torch.int64, device=device)


def check_key(key: Tensor, samples: tuple[int, ...] = ()) -> None:
    """A key may also come as one for each of ``samples``."""
    if not isinstance(key, Tensor):
        raise TypeError(f"key has to be a tensor from make_key, but got {type(key).__name__}")
    if key.dtype != torch.int64 or (key.shape != (2,) and key.shape != (*samples, 2)):
        raise ValueError(
            f"key has to be an int64 tensor of shape (2,), but got {key.dtype} of shape {tuple(key.shape)}"
        )


def checked_source(key: Tensor | None, generator: Generator | None) -> Tensor | Generator | None:
    """The ``key=`` or the ``generator=`` of a public function, whichever was given."""
    if key is not None:
        check_key(key)
        if generator is not None:
            raise ValueError("pass key or generator, not both")
        return key
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator has to be a torch.Generator, but got {type(generator).__name__}")
    return generator


def moved(words: Key | int, device: torch.device) -> Tensor:
    """The words as a tensor on this device, without waiting for a GPU that they go to."""
    words = words if isinstance(words, Tensor) else torch.tensor(words, device="cpu")
    # A clone is never pinned, so CUDA has read it by the time the call returns. A graph would read it too late.
    if words.is_cpu and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        return words.clone().to(device, non_blocking=True)
    return words.to(device)


def _tensor_key(x: Tensor, key: Tensor, keeps: bool) -> Tensor:
    beside = moved(key, x.device).contiguous()
    return key.clone() if keeps and beside is key else beside


@torch.inference_mode(False)
def _new_scratch() -> Tensor:
    return torch.frombuffer(bytearray(16), dtype=torch.int64)


def _random_words(device: torch.device, generator: Generator | None) -> Tensor:
    if generator is None:  # the overload with a generator has no lowering in Inductor
        return torch.randint(_WORD_BOUND, (2,), device=device)
    return torch.randint(_WORD_BOUND, (2,), device=device, generator=generator)


def _draw_on_gpu(index: int, generator: Generator | None) -> Key:
    """By value, unless a CUDA graph has to draw it again on each replay."""
    if torch.cuda.is_current_stream_capturing() or (generator is not None and generator.device.type != "cuda"):
        return _random_words(torch.device("cuda", index), generator)
    return _entry.reserve_key(generator or torch.cuda.default_generators[index], index)


_entry.set_up_keys(_new_scratch, _draw_on_gpu, _tensor_key)
# ``ready_key(x, source, keeps)`` is the key of a plain call on ``x``, as csrc/entry/key_source.h describes.
ready_key = _entry.ready_key
# ``folded_key(seed, offset, n)`` is `fold_in` for a key by value.
folded_key = _entry.folded_key
# What `position_of` the device was before this thread's latest key was drawn there by value.
last_position = _entry.last_position


def position_of(device: torch.device) -> int:
    """A number that stands for the state of the device's default generator. It leaves that state alone."""
    if device.type == "cuda":
        return _entry.next_position(torch.cuda.default_generators[device.index], device.index)
    return torch_private.unobserved(_entry.next_position, torch.default_generator, -1)


def _drawn_as_tensor(generator: Generator | None = None, *, device: torch.device, call: int) -> Tensor:
    """The key that a plain call would draw, so that a recomputation on the other route meets the same mask."""
    key = _draw_on_gpu(device.index, generator) if device.type == "cuda" else _random_words(device, generator)
    if isinstance(key, Tensor):
        return key
    # Two fills, since a copy from the host would wait for the GPU.
    tensor = torch.full((2,), key[0], dtype=torch.int64, device=device)
    tensor[1:].fill_(key[1])
    return tensor


# Torch 2.11 can rewind the generator for an operator without tensors only if its device is a keyword.
# Before 2.14 the compiler merges calls with equal arguments, even random ones, so each call has a number of its own.
library.define(
    "draw_key(Generator? generator=None, *, Device device, int call) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.pt2_compliant_tag),
)
library.impl("draw_key", _drawn_as_tensor, "CompositeExplicitAutograd")
torch.library.register_fake(
    "dropout_ext::draw_key",
    lambda generator=None, *, device, call: torch.empty(2, dtype=torch.int64, device=device),
    lib=library,
)
_calls = itertools.count(secrets.randbits(62))  # graphs that two processes have exported may meet in one


def draw_with_operator(device: torch.device, generator: Generator | None) -> Tensor:
    return torch.ops.dropout_ext.draw_key.default(generator, device=device, call=next(_calls))


@opaque_to_dynamo
def draw_key_tensor(device: torch.device, generator: Generator | None = None, compiled: bool = False) -> Tensor:
    """A fresh key from an operator that compilers, ``vmap``, ``checkpoint`` and CUDA graphs all understand."""
    if compiled and generator is None:
        from .._compile.memory_budget import recomputable_key

        if (key := recomputable_key(device)) is not None:
            return key
    if device.type != "cuda" or compiled or torch_private.inside_torch_func():
        return _random_words(device, generator)
    return draw_with_operator(device, generator)


def key_tensor(x: Tensor, source: Source) -> Tensor:
    """The key of a call on ``x`` that is not plain."""
    if isinstance(source, list):
        return torch.tensor(source, device="cpu")
    if not isinstance(source, Tensor):
        return draw_key_tensor(x.device, source, is_compiled())
    check_key_has_value(source, x)
    return source


def check_key_has_value(key: Tensor, x: Tensor) -> None:
    if key.is_meta and not x.is_meta:
        raise ValueError(f"key is on meta, so it has no value, but x is on {x.device}")
