"""mlx-lm's BatchGenerator, the same before and after it was rewritten in mlx-lm 0.31."""

import contextlib
from collections.abc import Iterator, Mapping

import mlx.nn as nn
from mlx_lm.generate import BatchGenerator, BatchStats

from tokensampler.mlx_lm.bridge import Bridge


@contextlib.contextmanager
def running(
    model: nn.Module, bridge: Bridge, options: Mapping[str, object], **rows: object
) -> Iterator[tuple[Iterator[list["BatchGenerator.Response"]], BatchStats]]:
    """The responses of each step, and statistics that are filled in at the end.

    `rows` are the arguments of `BatchGenerator.insert`. A response's `uid` is its index in them.
    """
    is_rewritten = hasattr(BatchGenerator, "next_generated")
    stops = [[token] for token in bridge.end_tokens] if is_rewritten else set(bridge.end_tokens)
    generator = BatchGenerator(model, stop_tokens=stops, sampler=bridge, **options)
    with contextlib.closing(generator):
        if is_rewritten:
            generator.insert(**rows)
            with generator.stats() as stats:
                yield iter(generator.next_generated, []), stats
            return
        del rows["all_tokens"]
        generator.insert(**rows)
        yield iter(generator.next, []), (stats := BatchStats())
        with contextlib.suppress(ZeroDivisionError):  # no time was spent, so there is no rate
            vars(stats).update(vars(generator.stats()))
