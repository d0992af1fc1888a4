"""`tokensampler serve` with a Llama that a test can watch, slow down and break.

The first argument is a folder. Each call of the model adds its input's shape to the file `calls`
there, and sleeps for as many seconds as the file `pace` says. SIGUSR1 makes it add a line to
the file `memory`: the blocks that Python holds, and the bytes that MLX does.

The tokenizer does not return from a text that holds HELD for as long as the file `hold` exists,
and the file `holding` exists meanwhile.
"""

import functools
import gc
import signal
import sys
import time
from pathlib import Path

import mlx.core as mx
from mlx_lm.models import llama
from transformers import PreTrainedTokenizerFast

from tokensampler.cli import main
from tokensampler.server.http import connections

FATAL = "a fatal prompt"
HELD = "a held text"
MOST_SENDING = 128  # so that a test can pass the limit with the files that it may open

if __name__ == "__main__":
    folder, forward = Path(sys.argv[1]), llama.Model.__call__
    calls = (folder / "calls").open("a", buffering=1)

    @functools.wraps(forward)
    def watched(model, inputs, **kwargs):
        print(*inputs.shape, file=calls)
        if inputs.shape[1] > 1 and any(b"fatal" in bytes(row) for row in (inputs % 256).tolist()):
            raise RuntimeError("out of memory")
        if (folder / "pace").exists():
            time.sleep(float((folder / "pace").read_text() or 0))
        return forward(model, inputs, **kwargs)

    encode = PreTrainedTokenizerFast._encode_plus

    def holding(tokenizer, text, *arguments, **options):
        if HELD in text:
            try:
                (folder / "holding").touch()
                while (folder / "hold").exists():
                    time.sleep(0.01)
            finally:
                (folder / "holding").unlink()
        return encode(tokenizer, text, *arguments, **options)

    def report_memory(*_):
        gc.collect()
        with (folder / "memory").open("a") as file:
            print(sys.getallocatedblocks(), mx.get_active_memory(), file=file)

    signal.signal(signal.SIGUSR1, report_memory)
    llama.Model.__call__ = watched
    PreTrainedTokenizerFast._encode_plus = holding
    connections.MOST_SENDING = MOST_SENDING
    sys.exit(main(["serve", *sys.argv[2:]]))
