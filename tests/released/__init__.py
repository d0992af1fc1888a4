"""What each release gave its users, recorded from its commit. The answers never change.

Each case is a function that uses only public names, and answers.json holds what it returned then.
This folder is for commit 8d89479, and `second` is for what commit 8f27c9b added.
"""

import os

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # the models' scores must have float32's precision
