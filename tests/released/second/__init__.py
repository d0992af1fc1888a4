"""The cases for what commit 8f27c9b added. Importing this package registers them."""

from tests.released.second import (  # noqa: F401
    commands,
    configs,
    generations,
    grammars,
    in_loops,
    in_vllm,
    pickles,
    server,
    surface,
)
