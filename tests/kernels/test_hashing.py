from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

from headrace.kernels.hashing import HashIndex, Keys, histogram, string_keys
from headrace.table.arrow import from_arrow


def keys_of(texts, device):
    strings = from_arrow(pa.array(texts), device)
    return string_keys(strings.data, strings.offsets)


@pytest.mark.parametrize("distinct", [1, 3, 1000, 200_000])
def test_integers_are_counted_and_found(device, distinct):
    random = np.random.default_rng(distinct)
    values = random.integers(-(2**63), 2**63, distinct)[random.zipf(1.2, 100_000) % distinct]
    index = HashIndex(Keys(torch.tensor(values, device=device)))
    totals = histogram(index.representatives, len(values)).cpu().numpy()
    assert dict(zip(values[totals > 0], totals[totals > 0], strict=True)) == Counter(values)

    queries = np.concatenate([values[:1000], random.integers(-(2**63), 2**63, 1000)])
    rows = index.find(Keys(torch.tensor(queries, device=device))).cpu().numpy()
    assert np.array_equal(rows >= 0, np.isin(queries, values))
    assert np.array_equal(values[rows[rows >= 0]], queries[rows >= 0])


def test_strings_stay_apart_when_every_hash_collides(device):
    texts = ["", "a", "a\0", "b", "abcdefgh", "abcdefgi", "abcdefghi", "abcdefghj"] * 40
    queries = [*texts[:8], "c", "abcdefghk"]

    def colliding(texts):
        keys = keys_of(texts, device)
        return keys._replace(words=torch.zeros_like(keys.words))

    index = HashIndex(colliding(texts))
    representatives = index.representatives.tolist()
    assert [texts[row] for row in representatives] == texts
    assert len(set(representatives)) == 8
    found = index.find(colliding(queries)).tolist()
    assert [texts[row] if row >= 0 else None for row in found] == [*texts[:8], None, None]


def test_heavy_weights_do_not_overflow(device):
    codes = torch.tensor([0, 2048, 1] * 10_000, dtype=torch.int32, device=device)
    weights = torch.tensor([2**40, 1, 2**20] * 10_000, device=device)
    totals = histogram(codes, 2049, weights)
    assert totals[[0, 1, 2048]].tolist() == [2**40 * 10_000, 2**20 * 10_000, 10_000]
    assert totals.count_nonzero() == 3
