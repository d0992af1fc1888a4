"""What version 0.1.0 gave its users, recorded from commit 8d89479. The answers never change.

Each case is a function that uses only public names, and answers.json holds what it returned then.
"""

import os

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # the models' scores must have float32's precision
