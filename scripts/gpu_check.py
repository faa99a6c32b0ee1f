"""``make gpu-check``: builds, times and tests everything on this machine's GPU, offline.

Each of its two parts takes at most eight minutes, and ``--steps`` picks parts or single steps. A step that fails or
runs out of time does not stop the others. The folder gets summary.md, log.txt and results.zip, which has the
benchmarks' JSON files. All three are up to date after every step, and log.txt after every line.

Under the tests' stand-in CUDA runtime it is a rehearsal: no step has a time limit, and the times mean nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import torch

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 470
# For an interrupted step to say where it was.
GRACE_SECONDS = 5
MC_MODELS = "small-mlp-1", "mlp-1024", "forecaster", "resnet18", "unet", "bert", "gpt2"


@dataclass
class Step:
    name: str
    seconds: float  # at most, and less if the steps before it took more than their share
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    needs_values: bool = False  # in a rehearsal of any other step, launches do nothing, so it can keep its real sizes


def parts(results: str, rehearse: bool) -> dict[str, list[Step]]:
    """The most telling steps come first."""
    python = sys.executable
    library, device = [python, "-m", "dropout_ext"], ["--device", "cuda"]
    architecture = "{}{}".format(*torch.cuda.get_device_capability())
    # pytest-benchmark aborts under xdist when warnings are errors.
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:benchmark"]
    pytest += ["-m", "gpu and not download", "-n", str(min(14, os.cpu_count() or 1))]
    pytest += ["--dist", "worksteal", "--failures-at-once"]
    sanitizer = [] if rehearse else ["compute-sanitizer", "--error-exitcode=1"]
    # Without the caching allocator each tensor is an allocation of its own, so overruns are seen.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def bench(name: str, *options: str) -> list[str]:
        return [*library, "bench", *device, "--seconds", "0.03", *options, "--json", f"{results}/{name}.json"]

    def script(name: str, *options: str) -> list[str]:
        return [python, f"benchmarks/{name}.py", *device, "--out", results, *options]

    build = [python, "setup.py", "-q", "build_ext", "--inplace"]
    building = Step("build", 150, build, {"DROPOUT_EXT_CUDA_ARCHS": architecture})
    headline = "--op", "dropout", "alpha", "fused", "add_norm", "--suite", "gpu"
    encoder = "--models", "large-encoder"
    return {
        "first": [
            building,
            Step("info", 30, [*library, "info"]),
            Step("headline", 50, bench("headline", *headline)),
            Step("training", 40, script("models", *encoder)),
            Step("tests", 200, pytest, {"OMP_NUM_THREADS": "1"}, needs_values=True),
            Step("sanitizer", 120, [*sanitizer, *library, "check"], uncached, needs_values=True),
        ],
        "second": [
            building,
            Step("compiled-training", 120, script("models", "--compiled", *encoder)),
            Step("cuda", 130, bench("cuda", "--suite", "gpu", "--compile")),
            Step("triton", 50, bench("triton", "--suite", "gpu", "--backend", "triton")),
            Step(
                "mc",
                80,
                script("mc", "--without", "loop", "converted loop", "--models", *MC_MODELS, *["--quick"] * rehearse),
                needs_values=True,
            ),
            Step("dropconnect", 60, bench("dropconnect", "--suite", "dropconnect")),
        ],
    }


def copy_lines(source: Iterable[str], log: IO[str]) -> None:
    for line in source:
        for target in (log, sys.stdout):
            print(line, end="", file=target, flush=True)


def run(step: Step, seconds: float | None, log: IO[str]) -> str:
    if seconds is not None and seconds <= 0:
        return "no time left"
    if not shutil.which(step.command[0]):
        return f"{step.command[0]} not found"
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"} | step.environment
    environment["STANDIN_COMPUTES"] = str(int(step.needs_values))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(step.command, cwd=ROOT, env=environment, start_new_session=True, **output) as process:
        reader = threading.Thread(target=copy_lines, args=(process.stdout, log))
        reader.start()
        try:
            return f"FAILED ({code})" if (code := process.wait(seconds)) else "ok"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would disturb later timings
            reader.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "out")))
    parser.add_argument("--steps", nargs="+", default=["first"], help="first (the default), second, or names of steps")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `make gpu-rehearsal` runs the same steps on a stand-in")
    rehearse = "STANDIN_BUILD" in os.environ

    with tempfile.TemporaryDirectory() as results:
        known = parts(results, rehearse)
        known |= {step.name: [step] for steps in known.values() for step in steps}
        if unknown := set(options.steps) - known.keys():
            parser.error(f"there is no step {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
        options.out.mkdir(parents=True, exist_ok=True)
        summary, verdicts = "| step | result | seconds |\n|---|---|---|\n", set()
        with (options.out / "log.txt").open("w") as log:
            for name in options.steps:
                deadline = time.monotonic() + PART_SECONDS
                for step in known[name]:
                    copy_lines([f"===== {step.name}\n"], log)
                    start = time.monotonic()
                    # A step that is asked for by name gets all the time of a part.
                    seconds = min(PART_SECONDS if step.name == name else step.seconds, deadline - start)
                    verdicts.add(verdict := run(step, None if rehearse else seconds, log))
                    summary += f"| {step.name} | {verdict} | {time.monotonic() - start:.0f} |\n"
                    (options.out / "summary.md").write_text(summary)
                    shutil.make_archive(str(options.out / "results"), "zip", results)
    print(summary)
    return int(verdicts != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
