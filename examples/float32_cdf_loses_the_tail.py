"""What a float32 CDF loses of a long tail, beside the fixed-point CDF.

A million categories: the first has probability 0.99, and each of the others 1e-8. Near 0.99,
float32 values are 6e-8 apart, so adding 1e-8 changes nothing and the CDF stops rising.

Needs matplotlib. Writes lost_tail.png to the current directory.
"""

import numpy as np
from matplotlib.figure import Figure

import tokensampler as ts

SIZE = DRAWS = 1_000_000
HEAD = 0.99
BINS = 40

probabilities = np.full(SIZE, (1 - HEAD) / (SIZE - 1))
probabilities[0] = HEAD
logits = np.log(probabilities).astype(np.float32)

float_cdf = np.cumsum(np.exp(logits - logits.max()), dtype=np.float32)
uniform = np.random.default_rng(0).random(DRAWS, np.float32)
methods = {
    "float32 CDF": (float_cdf, np.searchsorted(float_cdf, uniform * float_cdf[-1], side="right")),
    "tokensampler": (ts.fixed_point_cdf(logits), ts.categorical(logits, num_samples=DRAWS, seed=0)),
}

figure = Figure(figsize=(10, 4), layout="constrained")
mass_plot, draw_plot = figure.subplots(1, 2)
print(f"{'':14}{'reachable':>12}{'tail draws':>12}   (expected {DRAWS * (1 - HEAD):,.0f})")
for name, (cdf, draws) in methods.items():
    reachable = 1 + np.count_nonzero(np.diff(cdf))
    print(f"{name:14}{reachable:12,}{np.count_nonzero(draws):12,}")
    mass_plot.plot(np.arange(0, SIZE, 1000), (cdf[::1000] - cdf[0]) / cdf[-1], label=name, lw=3)
    counts, edges = np.histogram(draws[draws > 0], BINS, (1, SIZE))
    draw_plot.stairs(counts, edges, baseline=None, lw=3)

exact = {"color": "black", "linestyle": "--", "label": "exact"}
mass_plot.plot([0, SIZE], [0, 1 - HEAD], **exact)
mass_plot.set(title="Mass of the tail up to each category", xlabel="category")
mass_plot.legend()
draw_plot.axhline(DRAWS * (1 - HEAD) / BINS, **exact)
draw_plot.set(title=f"Draws in the tail, of {DRAWS:,}", xlabel="category")
figure.savefig("lost_tail.png")
print("wrote lost_tail.png")
