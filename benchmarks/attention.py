"""What ``python -m dropout_ext bench --suite attention`` leaves out: masks, grouped queries, samples and memory.

Run ``python benchmarks/attention.py [--out FOLDER] [--quick]``.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._ops.attention import ATTENTION
from dropout_ext.bench import Result, Timing, save_results, saved_bytes, table, time_interleaved
from dropout_ext.bench._operations import P, written_out

CPU = torch.device("cpu")
SAMPLES = 100


@dataclass(frozen=True)
class Case:
    group: str
    batch: int
    heads: int
    tokens: int
    width: int
    dtype: str = "float32"
    mask: str = "none"  # or "causal", "padding", "explicit causal" or "learned bias"
    key_heads: int | None = None
    keys: int | None = None

    def labels(self) -> dict[str, str]:
        heads = f"{self.heads}:{self.key_heads}" if self.key_heads else self.heads
        tokens = f"{self.tokens}:{self.keys}" if self.keys else self.tokens
        return {
            "group": self.group,
            "batch x heads x tokens x width": f"{self.batch} x {heads} x {tokens} x {self.width}",
            "dtype": self.dtype,
            "mask": self.mask,
        }

    def tensors(self, *samples: int) -> list[Tensor]:
        """The query, the key and the value, with the heads inside the tokens as a linear layer leaves them."""
        others = self.keys or self.tokens, self.key_heads or self.heads
        return [
            torch.randn(*samples, self.batch, *sizes, self.width, dtype=getattr(torch, self.dtype)).transpose(-2, -3)
            for sizes in ((self.tokens, self.heads), others, others)
        ]

    def attn_mask(self) -> Tensor | None:
        n = self.tokens
        if self.mask == "padding":
            return (torch.arange(n) < torch.linspace(n, n / 2, self.batch)[:, None]).view(-1, 1, 1, n)
        if self.mask == "explicit causal":
            lowest = torch.finfo(dtype := getattr(torch, self.dtype)).min
            return torch.full((self.batch, 1, n, n), lowest, dtype=dtype).triu(1)
        return torch.randn(1, self.heads, n, n, requires_grad=True) if self.mask == "learned bias" else None


def all_cases() -> Iterator[Case]:
    dtypes = "float32", "bfloat16"
    other = partial(Case, "other shapes")
    yield from [
        other(4, 12, 384, 64, mask="padding"),
        other(1, 6, 1000, 64, mask="explicit causal"),
        other(2, 8, 512, 64, mask="learned bias"),
        other(256, 3, 49, 32, mask="learned bias"),
        other(1, 16, 700, 128, mask="causal", key_heads=2),
        other(1, 8, 4096, 40, keys=77),
        other(16, 12, 1, 64, keys=500),
    ]
    for dtype, tokens in product(dtypes, (12, 32, 64, 128)):
        yield Case("samples", 1, 12, tokens, 64, dtype)
    for dtype, size in product(dtypes, [(12, 128, 32), (12, 1024, 64), (2, 4096, 64), (2, 16384, 64)]):
        yield Case("memory", 1, *size, dtype, "causal")
    yield Case("memory", 1, 8, 4096, 64, "bfloat16", "causal", key_heads=1)
    yield Case("memory", 8, 4, 1024, 64, mask="learned bias")


CONTENDERS: dict[str, Callable[..., Tensor]] = {
    "ours": partial(DF.scaled_dot_product_attention, dropout_p=P),
    "torch, no dropout": F.scaled_dot_product_attention,
    "torch": partial(F.scaled_dot_product_attention, dropout_p=P),
    "written out": lambda *tensors, is_causal, enable_gqa: written_out(*tensors, is_causal=is_causal),
}


def forward_and_step(case: Case, name: str) -> tuple[Callable[[], Tensor], Callable[[], object]]:
    tensors = [*(x.requires_grad_() for x in case.tensors()), case.attn_mask()]
    forward = partial(CONTENDERS[name], *tensors, is_causal=case.mask == "causal", enable_gqa=bool(case.key_heads))
    inputs, grad_out = [x for x in tensors if x is not None and x.requires_grad], torch.randn_like(tensors[0])
    return forward, lambda: torch.autograd.grad(forward(), inputs, grad_out)


def time_step(case: Case, seconds: float) -> Result:
    timings = time_interleaved({name: forward_and_step(case, name)[1] for name in CONTENDERS}, CPU, seconds)
    # Seven products of two operations for each weight and column, of which a causal call needs half.
    weights = case.batch * case.heads * case.tokens * (case.keys or case.tokens) / (1 + (case.mask == "causal"))
    return Result(case.labels(), timings, {"GFLOP/s": 14 * weights * case.width / timings["ours"].seconds / 1e9})


@torch.no_grad()
def time_samples(case: Case, seconds: float) -> Result:
    """A forward pass for each of many Monte Carlo samples."""
    tensors, key = case.tensors(SAMPLES), dx.make_key(1)
    arguments = *tensors, None, key, P, False, None, (0, 2, 1, 3), False
    calls = {"ours": partial(ATTENTION.over_samples, SAMPLES, (0, 0, 0, *[None] * 7), *arguments)}
    for name in list(CONTENDERS)[1:]:
        calls[name] = partial(
            CONTENDERS[name], *[x.flatten(0, 1) for x in tensors], None, is_causal=False, enable_gqa=False
        )
    return Result(case.labels(), time_interleaved(calls, CPU, seconds))


def print_memory(case: Case, name: str) -> None:
    """The bytes saved for backward, the rise of resident memory at the peak of a step, and the step's seconds."""

    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    forward, step = forward_and_step(case, name)
    saved = saved_bytes(forward)
    forward_and_step(Case(**asdict(case) | {"tokens": min(case.tokens, 800)}), name)[1]()  # loads the code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = peak(), time.perf_counter()
    step()
    print(saved, peak() - before, time.perf_counter() - start)


def measure_memory(case: Case) -> Result:
    """In new processes whose allocator returns freed blocks at once, since PyTorch does not count scratch memory."""
    names = ["ours", "torch, no dropout", *["torch"] * (case.tokens <= 4096)]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    figures, timings = {}, {}
    for name in names:
        command = [sys.executable, __file__, "--memory", json.dumps([asdict(case), name])]
        saved, peak, seconds = map(float, subprocess.check_output(command, env=environment).split())
        figures |= {f"saved MB, {name}": saved / 1e6, f"peak MB, {name}": peak / 1e6}
        timings[name] = Timing(seconds, 0)
    return Result(case.labels(), timings, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for the results file")
    parser.add_argument("--quick", action="store_true", help="one tiny case of each group, for a rehearsal")
    parser.add_argument("--memory", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.memory:
        return print_memory(Case(**args.memory[0]), args.memory[1])

    cases, seconds = list(all_cases()), 0.002 if args.quick else 0.15
    groups = list(dict.fromkeys(case.group for case in cases))
    if args.quick:
        cases = [Case(group, 2, 4, 96, 32) for group in groups]
    timed = {"samples": time_samples, "other shapes": time_step}
    results = [timed[case.group](case, seconds) if case.group in timed else measure_memory(case) for case in cases]
    for group in groups:
        print(table([result for result in results if result.labels["group"] == group]), end="\n\n")
    if args.out:
        save_results(args.out / "attention-other-cpu.json", results, CPU)


if __name__ == "__main__":
    main()
