import pickle

import numpy as np
import pytest

import tokensampler as ts
from tokensampler.controls.combined import Controls

STOP = 9


@pytest.mark.parametrize(
    ("count", "shortest", "longest"), [(2, 1, 256), (2, 3, 5), (3, 1, 4), (4, 2, 9), (3, 6, 6)]
)
def test_it_finds_exactly_the_loops(count, shortest, longest):
    generator, found = np.random.default_rng(count), []
    limit = ts.RepetitionLimit(count, [STOP], shortest=shortest, longest=longest)
    controls, text = Controls([limit], None, [1] * 50), []
    for _ in range(150):
        # Ids whose bytes also match across their edges.
        pattern = generator.choice([0, 1, 256, 257, 65536], generator.integers(1, 12)).tolist()
        for token in (pattern * 5)[: generator.integers(40)]:
            controls.append([token])
            text.append(token)
            periods = range(shortest, min(longest, len(text) // count) + 1)
            found.append(any(text[-n * count :] == text[-n:] * count for n in periods))
            assert controls.allowed(None, 1 << 17) == (None, STOP if found[-1] else None)
        back = int(generator.integers(len(text) + 1))
        controls.rewind(back)
        del text[len(text) - back :]
    assert 20 < sum(found) < len(found) - 20


def test_it_is_a_value():
    limit = ts.RepetitionLimit(3, np.array([7, 2, 7]), longest=9)
    assert repr(limit) == "RepetitionLimit(3, (7, 2), longest=9)"
    assert pickle.loads(pickle.dumps(limit)) == limit
    assert ts.RepetitionLimit.from_data(limit.as_data(), None) == limit
    assert ts.RepetitionLimit(3, 7) == ts.RepetitionLimit(3.0, {7})


@pytest.mark.parametrize(
    "wrong",
    [
        *({"count": value} for value in (1, 10**9, 2.5, True, None, [2, 3])),
        *({"end_tokens": value} for value in ([], None, "a", [-1])),
        *({"shortest": value} for value in (0, 300)),
        {"longest": 5000},
    ],
)
def test_a_bad_setting_is_refused_by_name(wrong):
    with pytest.raises((TypeError, ValueError), match=f"RepetitionLimit's {next(iter(wrong))}"):
        ts.RepetitionLimit(**{"count": 3, "end_tokens": [1]} | wrong)
