"""A particle filter that resamples systematically, by giving categorical_search its own words.

Evenly spaced words with one random offset give each particle its expected number of copies,
rounded up or down. Independent draws would scatter much more.
"""

import numpy as np

import tokensampler as ts

PARTICLES, STEPS = 10_000, 100
DRIFT, NOISE = 0.3, 1.0  # standard deviations of a step of the walk, and of a measurement

generator = np.random.default_rng(0)


def systematic_resample(log_weights):
    count = len(log_weights)
    spacing = np.uint64((2**64 - 1) // count)
    offset = generator.integers(spacing, dtype=np.uint64)
    words = offset + spacing * np.arange(count, dtype=np.uint64)
    return ts.categorical_search(ts.fixed_point_cdf(log_weights), words)


def worst_miscount(parents, weights):
    """How far a particle's number of copies is from its expected number, at most."""
    return np.abs(np.bincount(parents, minlength=PARTICLES) - PARTICLES * weights).max()


truth = np.cumsum(generator.normal(0, DRIFT, STEPS))
measurements = truth + generator.normal(0, NOISE, STEPS)

particles, estimates = np.zeros(PARTICLES), []
for measurement in measurements:
    particles = particles + generator.normal(0, DRIFT, PARTICLES)
    log_weights = -0.5 * ((measurement - particles) / NOISE) ** 2
    parents = systematic_resample(log_weights)
    particles = particles[parents]
    estimates.append(particles.mean())

for name, values in ("measurements", measurements), ("filter", estimates):
    print(f"RMS error of the {name}: {np.sqrt(np.mean((values - truth) ** 2)):.2f}")

weights = np.exp(log_weights) / np.exp(log_weights).sum()
independent = ts.categorical(log_weights, num_samples=PARTICLES, seed=0)
for name, chosen in ("systematic", parents), ("independent", independent):
    print(f"worst miscount in the last step, {name}: {worst_miscount(chosen, weights):.2f} copies")
