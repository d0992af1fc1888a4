"""Our sampler in the place of mlx-lm's and mlx-vlm's. `tokensampler.mlx_lm` has the public names.

Nothing here imports either package, since `tokensampler run` installs it before the program has.
"""
