"""What make_sampler has beyond mlx-lm's. tests/peers holds it to mlx-lm's distribution."""

import copy
import pickle

import mlx.core as mx
import numpy as np
import pytest

import tokensampler as ts
from tokensampler.mlx_lm import make_sampler

SCORES = mx.zeros((1, 1000))
SETTINGS = {"temp": 0.7, "top_p": 0.9, "min_p": 0.01, "top_k": 40, "top_n_sigma": 2.0}
SETTINGS |= {"p_less": True, "typical_p": 0.95, "xtc_probability": 0.0, "xtc_threshold": 0.0}


def tokens(sampler):
    return [sampler(SCORES).item() for _ in range(5)]


@pytest.mark.parametrize(
    "again",
    [lambda s: s, lambda s: pickle.loads(pickle.dumps(s)), copy.copy, lambda s: s.replace(seed=3)],
    ids=["itself", "pickled", "copied", "replaced"],
)
def test_it_shows_its_settings(again):
    sampler = again(make_sampler(**SETTINGS, seed=3))
    assert isinstance(sampler, ts.Sampler)
    assert {name: getattr(sampler, name) for name in SETTINGS} == SETTINGS
    assert tokens(sampler) == tokens(make_sampler(**SETTINGS, seed=3))


def test_another_chain_does_not_show_the_old_settings():
    assert not hasattr(make_sampler(0.7).replace(stages=[ts.Temperature(0)]), "temp")


def test_a_program_may_label_it_but_not_change_it():
    sampler = make_sampler(0.7, top_p=0.9)
    sampler.temp, sampler.top_p, sampler.request = 0.7, 0.9, "a"
    assert sampler.request == "a"
    for name in "temp", "top_p", "seed":
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(sampler, name, 0.5)


@pytest.mark.parametrize("temp", [0.0, 1.0])
def test_a_seed_is_the_samplers_own(temp):
    sampler = make_sampler(temp, seed=5)
    assert sampler.seed == 5
    assert tokens(sampler) == tokens(ts.Sampler(temperature=temp, seed=5))


def test_p_less_measures_the_tempered_row_and_later_cuts_the_plain_one():
    scores = np.log([0.4, 0.25, 0.2, 0.1, 0.05])

    def kept(*args, **kwargs):
        return np.count_nonzero(make_sampler(*args, p_less=True, **kwargs).probs(scores))

    assert (kept(1.0), kept(4.0)) == (1, 3)
    assert kept(4.0, min_p=0.6) == 2  # tempered, the third is 0.84 times as likely as the first
