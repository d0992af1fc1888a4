"""NumPy samplers for the kit to judge, sound and broken. They share no code with ours."""

import numpy as np


def inverse_cdf(dtype=np.float64, reach=None, normalize=True, seed=0):
    """The first id whose running sum passes a random number, found by a mask and argmin."""
    generator = np.random.default_rng(seed)

    def sample(scores):
        if not np.isfinite(scores.max(axis=-1)).all():
            raise ValueError("no distribution")
        cdf = np.exp(scores.astype(dtype)).cumsum(axis=-1)
        target = generator.random((*scores.shape[:-1], 1), dtype)
        below = cdf <= (target * cdf[..., -1:] if normalize else target)
        if reach:
            below[..., reach:] = False
        return below.argmin(axis=-1) if normalize else below[..., :-1].sum(axis=-1)

    return sample


def short_mask():
    return inverse_cdf(reach=65_536)


def sixteen_bit_index():
    sound = inverse_cdf()
    return lambda scores: sound(scores).astype(np.uint16)


def float32_cdf():
    return inverse_cdf(np.float32)


def clamped_float32_cdf():
    return inverse_cdf(np.float32, normalize=False)
