"""Ratios and their ranges, on a planted clock."""

import random
import time
from functools import partial

import pytest
import torch

from dropout_ext.bench import Timing, time_interleaved
from dropout_ext.bench._timing import ratio


class Clock:
    """Time passes only in `work`, and the machine's speed changes every few milliseconds."""

    def __init__(self, slowdown, seed):
        self.now, self.until, self.factor = 0.0, 0.0, 1.0
        self.draw = partial(slowdown, random.Random(seed))

    def work(self, seconds):
        if self.now >= self.until:
            self.until, self.factor = self.now + 0.007, self.draw()
        self.now += seconds * self.factor


def quiet(draw):
    return 1 + draw.random() / 1000


def noisy(draw):
    return draw.lognormvariate(0, 0.5)


def busy(draw):
    return 60 if draw.random() < 0.3 else 1 + draw.random()


@pytest.fixture
def measure(monkeypatch):
    def measure(slowdown, seed, true_ratio, patience):
        clock = Clock(slowdown, seed)
        monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
        calls = {"ours": partial(clock.work, 0.002), "theirs": partial(clock.work, 0.002 * true_ratio)}
        timings = time_interleaved(calls, torch.device("cpu"), 0.05, patience=patience)
        return ratio(timings["theirs"], timings["ours"]), len(timings["ours"].rounds), clock.now

    return measure


@pytest.mark.parametrize("slowdown", [quiet, noisy, busy])
@pytest.mark.parametrize("patience", [0, 2])
def test_noise_alone_is_seldom_a_clear_difference(measure, slowdown, patience):
    found = [measure(slowdown, seed, 1, patience)[0] for seed in range(100)]
    assert sum(each.is_clear for each in found) <= 6
    assert all(str(each).startswith("no clear difference (") for each in found if not each.is_clear)


def test_more_rounds_are_taken_only_where_they_help(measure):
    (value, low, high), rounds, _ = measure(quiet, 0, 1.5, 10)
    assert (rounds, round(value, 2)) == (7, 1.5)
    assert 1.49 < low <= high < 1.51
    hasty, patient = ([measure(noisy, seed, 1.5, patience)[0] for seed in range(20)] for patience in (0, 10))
    assert sum(each.is_clear for each in hasty) < 10
    assert all(each.is_clear for each in patient)
    assert sum(each.low < 1.5 < each.high for each in patient) >= 18


def test_the_rounds_end_in_time(measure):
    (_, _, without), (_, rounds, taken) = (measure(noisy, 1, 1.5, patience) for patience in (0, 0.5))
    assert rounds > 7
    assert 0.4 < taken - without < 0.55


def test_a_timing_without_rounds_has_no_range():
    assert ratio(Timing(3.0, 0.1), Timing(2.0, 0.1)) == (1.5, 1.5, 1.5)
