"""The specification in plain NumPy: slow, sorted and obvious. Every back end must equal it.

Read `arithmetic`, `row`, `draw` and `run` first; `cuts`, `edits`, `controls`, `temperature` and
`memory` hold one function for each stage.
"""

from tokensampler.reference.run import run

__all__ = ["run"]
