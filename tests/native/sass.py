"""Reads sm_90 machine code with the cuobjdump that comes with Triton."""

import heapq
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Kernel:
    name: str
    resources: dict  # REG, STACK, SHARED, LOCAL
    code: list  # of instructions, 16 bytes apart

    def count(self, pattern):
        return sum(bool(re.search(pattern, instruction)) for instruction in self.code)

    def shortest_run(self, pattern, times):
        """Instructions on the shortest way from entry to exit that meets `pattern` this many times."""
        queue, seen = [(0, 0, 0)], set()
        while queue:
            length, at, met = heapq.heappop(queue)
            if (at, met) in seen:
                continue
            seen.add((at, met))
            instruction = self.code[at]
            met = min(times, met + bool(re.search(pattern, instruction)))
            if "EXIT" in instruction and met == times:
                return length + 1
            if branch := re.search(r"BRA.* (0x[0-9a-f]+)", instruction):
                heapq.heappush(queue, (length + 1, int(branch[1], 16) // 16, met))
            if not re.fullmatch(r"EXIT|BRA 0x[0-9a-f]+", instruction):
                heapq.heappush(queue, (length + 1, at + 1, met))
        raise AssertionError(f"no path through {self.name} meets {pattern} {times} times")


def kernels_in(binary):
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}

    def dump(option):
        command = ["cuobjdump", "-arch", "sm_90", option, binary]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

    usage = dict(re.findall(r"Function (\S+):\n\s*(.*)", dump("-res-usage")))
    kernels = []
    for listing in dump("-sass").split("Function : ")[1:]:
        symbol = listing.split()[0]
        resources = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage[symbol])}
        kernels.append(Kernel(symbol, resources, re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) *;", listing)))
    return kernels


def assert_stays_in_registers(kernel):
    assert (kernel.resources["STACK"], kernel.resources["LOCAL"], kernel.count(r"\b(LDL|STL)")) == (0, 0, 0), (
        kernel.name
    )


def assert_moves_16_bytes(kernel):
    assert kernel.count(r"LDG\.E\.128") >= 2, kernel.name
    assert kernel.count(r"STG\.E\.128") >= 2, kernel.name
