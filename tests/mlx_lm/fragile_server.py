"""`tokensampler serve` with a model that raises on one prompt, as if it ran out of memory."""

import sys

from mlx_lm.models import llama

from tokensampler.cli import main

FATAL = "a fatal prompt"

if __name__ == "__main__":
    forward = llama.Model.__call__

    def fragile(model, inputs, **kwargs):
        if any(b"fatal" in bytes(row) for row in (inputs % 256).tolist()):
            raise RuntimeError("out of memory")
        return forward(model, inputs, **kwargs)

    llama.Model.__call__ = fragile
    sys.exit(main(["serve", *sys.argv[1:]]))
