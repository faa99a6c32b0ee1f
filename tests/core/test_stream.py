"""Known answers. Stored keys stand for these masks in every release, so the vectors never change."""

import json
from pathlib import Path

import pytest
import torch

import dropout_ext as dx
import dropout_ext.functional as DF
from dropout_ext._core import noise_kinds, stream

VECTORS = json.loads((Path(__file__).parent / "stream_vectors.json").read_text())
PHILOX = next(cases for name, cases in VECTORS.items() if name.startswith("philox"))


def words(text):
    return [int(word, 16) for word in text.split()]


def key_of(case):
    return dx.make_key(case["seed"], case["offset"])


def bits(kept):
    return "".join(str(int(bit)) for bit in kept)


@pytest.mark.parametrize("case", PHILOX)
def test_philox(case):
    c, k = words(case["counter"]), words(case["key"])
    seed, offset, block = k[0] | k[1] << 32, c[0] | c[1] << 32, c[2] | c[3] << 32
    assert list(stream.philox(seed, offset, block)) == words(case["words"])
    on_tensors = stream.philox(*dx.make_key(seed, offset), dx.make_key(block)[0])
    assert [int(word) for word in on_tensors] == words(case["words"])


@pytest.mark.parametrize("case", VECTORS["stream"])
def test_specification(case):
    first = case["first_element"]
    assert stream.draws(key_of(case), 8, first).tolist() == words(case["first_draws"])
    z = stream.noise_values(key_of(case), noise_kinds.BERNOULLI, int(case["p"] * 2**32), 32, first)
    assert bits(z) == case["kept"]


@pytest.mark.parametrize("case", [case for case in VECTORS["stream"] if case["first_element"] < 100])
def test_masks(device, case):
    out = DF.dropout(torch.ones(case["first_element"] + 32, device=device), case["p"], key=key_of(case))
    assert bits(out[-32:] != 0) == case["kept"]


@pytest.mark.parametrize("case", VECTORS["uniform"])
def test_uniform(device, case):
    out = DF.uniform_dropout(torch.ones(8, device=device), key=key_of(case)) / 2
    assert out.tolist() == pytest.approx(case["values"], abs=1e-7)


@pytest.mark.parametrize("case", VECTORS["gaussian"])
def test_gaussian(device, case):
    out = DF.gaussian_noise(torch.zeros(8, device=device), 1.0, key=key_of(case))
    assert out.tolist() == pytest.approx(case["values"], abs=3e-6)


@pytest.mark.parametrize("case", VECTORS["fold_in"])
def test_fold_in(case):
    for n in (case["n"], torch.tensor(case["n"])):
        assert torch.equal(dx.fold_in(key_of(case), n), dx.make_key(*case["result"]))


def test_the_threshold_is_exact_to_the_last_bit(device):
    key, x = dx.make_key(42, 7), torch.ones(8, device=device)
    for i, draw in enumerate(stream.draws(key, 8).tolist()):
        assert DF.dropout(x, draw / 2**32, key=key)[i] != 0
        assert DF.dropout(x, (draw + 1) / 2**32, key=key)[i] == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dx.make_key(-1), ValueError, "seed.*-1"),
        (lambda: dx.make_key(0, 2**64), ValueError, "offset.*18446744073709551616"),
        (lambda: dx.make_key(1.5), TypeError, "seed.*1.5"),
        (lambda: dx.fold_in(dx.make_key(0), 2**63), ValueError, "n has"),
        (lambda: dx.fold_in(dx.make_key(0), torch.zeros(2)), ValueError, r"float32 of shape \(2,\)"),
        (lambda: dx.fold_in(3, 0), TypeError, "int"),
    ],
)
def test_bad_keys(call, error, message):
    with pytest.raises(error, match=message):
        call()
