"""How many samples run at once. The answer never depends on how many there are in all."""

from functools import cache

import torch

from ._replay import Replay

# What one chunk's live tensors may take on a CPU, so that they stay in the last-level cache.
_CACHE_BYTES = 8 << 20
# Tensors above 32 MiB get fresh pages from the system every time.
_MOST_CPU_BYTES = 48 << 20
# On a GPU, this much keeps every multiprocessor busy, and more would only take memory.
_GPU_BYTES = 1 << 30
_MOST_SAMPLES = 1024


@cache
def keep_freed_memory() -> None:
    """Stops glibc from handing each chunk's memory back to the system, only to fault it in again for the next.

    It keeps twice the largest block that has been freed, of up to 32 MiB. This one is never touched.
    """
    bytes(31 << 20)


def chunk_size(replay: Replay, device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        budget = min(_GPU_BYTES, (torch.cuda.mem_get_info(device)[0] + cached) // 4)
    else:
        # Weights that do not fit in the cache are read once a chunk, so larger chunks spread that cost.
        budget = max(_CACHE_BYTES, min(4 * replay.largest_constant(), _MOST_CPU_BYTES))
    return max(1, min(_MOST_SAMPLES, budget // replay.bytes_a_sample()))
