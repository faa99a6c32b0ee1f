"""Time `batch_bald` on the predictions of an untrained MLP with dropout.

Run ``python benchmarks/batch_bald.py [--baal] [--out FOLDER]``. baal has to be installed for ``--baal``. It gets as
many drawn labellings as we use, and only the smallest pool, since it is far slower.
"""

import time
from collections.abc import Callable
from functools import partial

import mc_cases as cases
import torch
from torch import Tensor

import dropout_ext as dx
from dropout_ext.bench import Result, Timing, save_results, table

PICKS, LABELLINGS = 20, 1024
LARGEST_POOL_FOR_BAAL = 2000


def predictions(samples: int, pool: int) -> Tensor:
    torch.manual_seed(0)
    case = cases.mlp((20, 128, 64, 10), pool)
    mc = dx.MCPredictor(case.model, samples, consistent=True)
    # Large inputs make the network as sure of itself as a trained one.
    return mc.predict_loader((20 * case.inputs()).split(4096), keep_samples=True, progress=False).samples


def with_baal(probabilities: Tensor) -> Callable[[], object]:
    from baal.active.heuristics import BatchBALD

    heuristic = BatchBALD(PICKS, num_draw=LABELLINGS // len(probabilities))  # for each sample
    return partial(heuristic, probabilities.permute(1, 2, 0).contiguous().numpy())


def one_call(call: Callable[[], object]) -> Timing:
    start = time.perf_counter()
    call()
    return Timing(time.perf_counter() - start, 0)


def main() -> None:
    parser = cases.parser(__doc__)
    parser.add_argument("--baal", action="store_true", help="also time baal's BatchBALD")
    args, results = parser.parse_args(), []
    for samples, pool in [(4, 50)] if args.quick else [(20, 2000), (20, 50_000), (100, 50_000)]:
        probabilities = predictions(samples, pool)
        on_device = probabilities.to(args.device)
        calls = {"batch_bald": lambda x=on_device: dx.batch_bald(x, PICKS, labellings=LABELLINGS).cpu()}
        if args.baal and pool <= LARGEST_POOL_FOR_BAAL:
            calls["baal"] = with_baal(probabilities)
        labels = {"samples": str(samples), "pool": f"{pool:,}"}
        results.append(Result(labels, {name: one_call(call) for name, call in calls.items()}, {}))
    print(table(results))
    if args.out:
        save_results(args.out / f"batch-bald-{args.device.type}.json", results, args.device)


if __name__ == "__main__":
    main()
