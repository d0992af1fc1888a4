import numpy as np
import pytest

from tokensampler.reference.philox import Key, philox

# Counter, key and output of the three philox4x32-10 known-answer tests of Random123.
PUBLISHED = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "output"), PUBLISHED)
def test_published_vectors(counter, key, output):
    assert philox(counter, key) == output


def test_published_vectors_as_arrays():
    counters, keys, outputs = (np.array(part, np.uint64).T for part in zip(*PUBLISHED, strict=True))
    np.testing.assert_array_equal(philox(tuple(counters), tuple(keys)), outputs)


def test_where_seed_stream_position_and_index_go():
    key = Key(seed=0x299F31D0_A4093822, stream=0x85A308D3, position=0x03707344_13198A2E)
    assert key.word(2 * 0x243F6A88) == 0x94FDCCEB_D16CFE09
    assert key.word(2 * 0x243F6A88 + 1) == 0x24126EA1_5001E420
