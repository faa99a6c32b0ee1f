"""``make gpu-check``: builds, tests and times everything on this machine's GPU, offline, within eight minutes.

A step that fails or runs out of time does not stop the others. The folder gets summary.md, log.txt and the
benchmarks' JSON files, the many small ones in a zip.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 470


@dataclass
class Step:
    name: str
    seconds: float  # at most, and less if the steps before it took more than their share
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def stages(out: Path, scratch: str, rehearse: bool) -> list[list[Step]]:
    """The steps of a stage run together, so each benchmark has a stage of its own."""
    python = sys.executable
    library, pytest = [python, "-m", "dropout_ext"], [python, "-m", "pytest", "-q", "--tb=short", "-rf"]
    device = ["--device", "cpu" if rehearse else "cuda"]
    architecture = "90" if rehearse else "{}{}".format(*torch.cuda.get_device_capability())
    build = [python, "setup.py", "-q", "build_ext"]
    # A rehearsal leaves the installed module, with all its architectures, as it is.
    build += ["--build-lib", "build/rehearsal", "--build-temp", "build/rehearsal"] if rehearse else ["--inplace"]
    workers = str(min(8, os.cpu_count() or 1))
    sanitizer = [] if rehearse else ["compute-sanitizer", "--error-exitcode=1"]
    # Without the caching allocator each tensor is an allocation of its own, so overruns are seen.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    bench = [*library, "bench", *device, "--suite", "gpu", "--seconds", "0.03"]
    bench += ["--shape", "256", "--pass", "forward"] if rehearse else []
    script = [*device, "--out", scratch, *(["--quick"] if rehearse else [])]
    return [
        [Step("build", 120, build, {"DROPOUT_EXT_CUDA_ARCHS": architecture})],
        [
            Step("info", 60, [*library, "info"]),
            Step("tests", 150, [*pytest, "-n", workers, "-m", "gpu and not download"], {"OMP_NUM_THREADS": "1"}),
            Step("check under compute-sanitizer", 150, [*sanitizer, *library, "check"], uncached),
        ],
        [Step("triton", 50, [*bench, "--backend", "triton", "--json", str(out / "triton.json")])],
        [Step("cuda", 130, [*bench, "--compile", "--json", str(out / "cuda.json")])],
        [Step("dropconnect", 60, [python, "benchmarks/dropconnect.py", *script])],
        [Step("mc", 80, [python, "benchmarks/mc.py", *script])],
    ]


def run(step: Step, deadline: float) -> tuple[str, float, str]:
    """The verdict, the seconds taken and the output."""
    start = time.monotonic()
    if start >= deadline:
        return "no time left", 0, ""
    if not shutil.which(step.command[0]):
        return f"{step.command[0]} not found", 0, ""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | step.environment
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = process.wait(min(step.seconds, deadline - start))
            verdict = f"FAILED ({code})" if code else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would disturb later timings
            process.wait()
            verdict = "OUT OF TIME"
        log.seek(0)
        return verdict, time.monotonic() - start, log.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with Triton's interpreter and tiny sizes")
    options = parser.parse_args()
    if options.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `make gpu-rehearsal` runs the same steps on the CPU")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    deadline, verdicts, log = time.monotonic() + TOTAL_SECONDS, [], []
    summary = ["| step | result | seconds |", "|---|---|---|"]
    scratch = tempfile.TemporaryDirectory()
    for stage in stages(out, scratch.name, options.rehearse):
        with ThreadPoolExecutor() as pool:
            outcomes = list(pool.map(lambda step: run(step, deadline), stage))
        for step, (verdict, seconds, output) in zip(stage, outcomes, strict=True):
            verdicts.append(verdict)
            summary.append(f"| {step.name} | {verdict} | {seconds:.0f} |")
            log.append(f"===== {step.name}: {verdict}\n{output}")
            print(f"===== {step.name}: {verdict}\n{output[-1200:]}", flush=True)
        (out / "log.txt").write_text("\n".join(log))
        (out / "summary.md").write_text("\n".join(summary) + "\n")
    shutil.make_archive(str(out / "dropconnect-and-mc"), "zip", scratch.name)
    scratch.cleanup()
    print(*summary, sep="\n")
    return int(set(verdicts) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
