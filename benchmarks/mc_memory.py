"""Peak memory of MCPredictor on a U-Net as the number of samples grows, and then of repeating the batch.

Run ``python benchmarks/mc_memory.py [--device cuda] [--out FOLDER]``. The figure is how far the process's peak
resident memory, or on a GPU the allocator's peak, has risen above that of one plain pass.
"""

import resource
import sys
import time

import mc_cases as cases
import torch

import dropout_ext as dx
from dropout_ext.bench import Result, Timing, save_results, table


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.no_grad()
def main() -> None:
    parser = cases.parser(__doc__)
    args = parser.parse_args()
    case = cases.unet(1, 4 if args.quick else 64)
    model, x = dx.enable_dropout_only(case.model.to(args.device)), case.inputs().to(args.device)
    model(x)
    before, results = peak_bytes(args.device), []

    # A peak never falls, so the cases come in rising order.
    for method, samples in [*(("MCPredictor", n) for n in (100, 1000, 10_000)), ("repeat", 100), ("repeat", 1000)]:
        samples //= 50 if args.quick else 1
        start = time.perf_counter()
        if method == "repeat":
            model(x.repeat(samples, 1, 1, 1)).softmax(1).mean(0).cpu()
        else:
            dx.MCPredictor(model, samples, task=case.task)(x).mean.cpu()
        timing = {"one call": Timing(time.perf_counter() - start, 0)}
        figures = {"peak, MB": (peak_bytes(args.device) - before) / 1e6}
        results.append(Result({"method": method, "samples": f"{samples:,}"}, timing, figures))
    print(table(results))
    if args.out:
        save_results(args.out / f"mc-memory-{args.device.type}.json", results, args.device)


if __name__ == "__main__":
    main()
