"""Prints what the installed vLLM requires, up to torch. From there on, its list is for GPUs."""

import itertools
from importlib.metadata import requires

print(*itertools.takewhile(lambda line: not line.startswith("torch=="), requires("vllm")), sep="\n")
