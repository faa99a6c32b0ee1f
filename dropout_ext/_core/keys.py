"""Keys: making, checking and drawing them."""

import itertools
import operator
import secrets
import threading

import torch
from torch import Generator, Tensor
from torch.utils.checkpoint import CheckpointPolicy

from . import torch_private
from .checks import check_storage

# What a launch takes: a tensor of shape (2,) or (samples, 2), or the two words themselves as signed integers.
Key = Tensor | list[int]
# Where a call's noise comes from: a key, or the generator to draw one from. None is PyTorch's default generator.
Source = Key | Generator | None

# Every operator of ours is defined in this library.
library = torch.library.Library("dropout_ext", "DEF")

# Inductor computes high - low in int64, so drawn words have 62 bits.
_WORD_BOUND = 2**62
_WORD_MASK = _WORD_BOUND - 1
# Any odd number with mixed bits would do.
_SCRAMBLER = 0xD1B54A32D192ED03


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


def key_beside(x: Tensor, key: Tensor, samples: tuple[int, ...] = ()) -> Key:
    """A key tensor as a kernel on the device of ``x`` can read it."""
    check_key(key, samples)
    check_storage(key)
    return key.tolist() if key.is_cpu and key.dim() == 1 else moved(key, x.device).contiguous()


def moved(words: Key | int, device: torch.device) -> Tensor:
    """The words as a tensor on this device, without waiting for a GPU that they go to."""
    words = words if isinstance(words, Tensor) else torch.tensor(words, device="cpu")
    # A clone is never pinned, so CUDA has read it by the time the call returns. A graph would read it too late.
    if words.is_cpu and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        return words.clone().to(device, non_blocking=True)
    return words.to(device)


class _Scratch(threading.local):
    @torch.inference_mode(False)
    def __init__(self) -> None:
        words = memoryview(bytearray(16)).cast("q")
        self.draw_and_words = torch.frombuffer(words, dtype=torch.int64).random_, words


_scratch = _Scratch()
_offset_lock = threading.Lock()


def reserve_key(generator: Generator) -> list[int]:
    """A key from one step of a CUDA generator, with no launch."""
    if hasattr(generator, "philox_state"):  # from torch 2.14, and atomic against PyTorch's own kernels too
        seed, words, _ = map(int, generator.philox_state(4))
    else:
        # Setting the generator's own offset would make cuDNN rebuild the dropout state of its RNNs, and wait for
        # the GPU. This twin shares the offset, but not the flag that asks for that.
        twin = generator.graphsafe_get_state()
        with _offset_lock:
            seed, words = twin.initial_seed(), twin.get_offset()
            twin.set_offset(words + 4)
    # The seed is scrambled to keep clear of `make_key(seed)` and of PyTorch's kernels, which would share its counters.
    # The low half of the offset is left for samples to count in.
    high, low = divmod(words % 2**64 // 4, 2**32)
    return [signed(seed ^ (_SCRAMBLER * (high + 1))), signed(low << 32)]


def _random_words(device: torch.device, generator: Generator | None) -> Tensor:
    if generator is None:  # the overload with a generator has no lowering in Inductor
        return torch.randint(_WORD_BOUND, (2,), device=device)
    return torch.randint(_WORD_BOUND, (2,), device=device, generator=generator)


def draw_key(x: Tensor, generator: Generator | None) -> Key:
    """A fresh key for a plain call on ``x``, by value wherever that does not wait for a GPU."""
    if x.is_cpu:
        # The same numbers as `_random_words` gives, without its allocation or any argument to parse.
        draw, words = _scratch.draw_and_words
        if generator is None:
            draw()
        else:
            draw(generator=generator)
        return [words[0] & _WORD_MASK, words[1] & _WORD_MASK]
    return _draw_on_gpu(x.device, generator)


def last_position() -> int:
    """What `position_of` the CPU was before this thread's latest `draw_key` there."""
    return _scratch.draw_and_words[1][0]


def position_of(device: torch.device) -> int:
    """A number that stands for the state of the device's default generator. It leaves that state alone."""
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        return hash((device.index, generator.initial_seed(), generator.get_offset()))
    torch_private.unobserved(lambda: _scratch.draw_and_words[0](generator=torch.default_generator.clone_state()))
    return last_position()


def _draw_on_gpu(device: torch.device, generator: Generator | None) -> Key:
    if torch.cuda.is_current_stream_capturing() or (generator is not None and generator.device.type != "cuda"):
        return _random_words(device, generator)
    return reserve_key(generator or torch.cuda.default_generators[device.index])


def _drawn_as_tensor(generator: Generator | None = None, *, device: torch.device, call: int) -> Tensor:
    """The key that a plain call would draw, so that a recomputation on the other route meets the same mask."""
    key = _draw_on_gpu(device, generator) if device.type == "cuda" else _random_words(device, generator)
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


def draw_key_tensor(device: torch.device, generator: Generator | None = None, compiled: bool = False) -> Tensor:
    """A fresh key from an operator that compilers, ``vmap``, ``checkpoint`` and CUDA graphs all understand."""
    if compiled and generator is None and torch_private.has_memory_budget():
        # Backward may draw this key again. The tag makes the compiler rewind the generator when it does, and
        # Inductor would lose the tag in rewriting `torch.randint`.
        key = torch.ops.dropout_ext.draw_key.default(device=device, call=next(_calls))
        if node := torch_private.traced_node(key):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        return key
    if device.type != "cuda" or compiled or torch_private.inside_torch_func():
        return _random_words(device, generator)
    return torch.ops.dropout_ext.draw_key.default(generator, device=device, call=next(_calls))
