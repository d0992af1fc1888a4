"""Write the table of stages.md that says where each stage works. It needs the dev extra.

Each column hands an example of each stage to the code that would accept or refuse it. Run this from
the repository's root, as `python -m docs.make_table`.
"""

import contextlib
import functools
import inspect
import re
import runpy
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx_lm import generate
from mlx_lm.tokenizer_utils import TokenizerWrapper

import tokensampler as ts
from benchmarks.tiny_models import CONFIG, EOS, tiny_llama, tiny_tokenizer
from tokensampler import hf, mlx_lm, trl
from tokensampler.backends.gpu.program import program_for
from tokensampler.grammar import Grammar
from tokensampler.settings import Settings, sampler_arguments
from tokensampler.settings.dialects import SERVER
from tokensampler.settings.table import ENTRIES
from tokensampler.trl.settings import _refuse_unscorable

PAGE = Path(__file__).with_name("stages.md")
TABLE = re.compile(r"^\| \| `run` \|.*\n(\|.*\n)*", re.MULTILINE)

TOKENIZER = tiny_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"])
SIZE, PROMPT = len(TOKENIZER), [65, 66]
GRAMMAR = Grammar.regex("[a-z]+", TOKENIZER)

# A value that turns a setting on, for each form that settings have.
VALUES = {
    **{"number": 0.5, "count": 2, "flag": True, "ids": [97], "sequences": [[97, 98]]},
    **{"bias": {97: 1}, "texts": ["ab"], "loop": {"min_count": 3, "max_pattern_size": 4}},
}
# The arguments of the stages that need other than 0.5 for their first.
ARGUMENTS = {
    ts.AllowedTokens: ([97, 98],),
    ts.BannedPhrases: (["ab"], TOKENIZER),
    ts.BannedSequences: ([[97, 98]],),
    ts.BannedTokens: ([1],),
    ts.DynamicTemperature: (0.5, 1.5),
    ts.LogitBias: ({97: 1},),
    ts.MinTokens: (2, [EOS]),
    ts.NoRepeatNGram: (2,),
    ts.PLess: (),
    ts.RepetitionLimit: (3, [EOS]),
    ts.Thinking: (TOKENIZER,),
    ts.TopK: (2,),
}


class OwnControl:
    def matcher(self, prompt):
        return GRAMMAR.matcher(prompt)


def hook(tokens, scores):
    return scores


def examples():
    """A stage for each row's label. None stands for a grammar, which is an argument of a loop."""
    found = {}
    for name in ts.__all__:
        kind = getattr(ts, name)
        if kind is ts.ThinkingBudget:
            found[f"`{name}`"] = kind(2, start=[1], end=[2])
        elif inspect.isclass(kind) and ts.Stage in kind.__mro__[1:]:
            found[f"`{name}`"] = kind(*ARGUMENTS.get(kind, (0.5,)))
    return found | {
        "`RepetitionPenalty(normalized=True)`": ts.RepetitionPenalty(1.5, normalized=True),
        "A hook": hook,
        "A control of your own": OwnControl(),
        "A `Grammar`": None,
    }


def parts(stage):
    """The sampler, and the keywords that a loop gets with it."""
    if stage is None:
        return ts.Sampler(seed=0), {"grammar": GRAMMAR}
    return ts.Sampler(stages=[stage], seed=0), {}


def accepts(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except ValueError:
        return False
    return True


def takes_a_grammar(function):
    return "grammar" in inspect.signature(function).parameters


def kind_of(stage):
    return type(stage), getattr(stage, "normalized", False)


@functools.cache
def made_by_make_sampler():
    parameters = inspect.signature(mlx_lm.make_sampler).parameters.values()
    on = {float: 0.5, int: 2, bool: True}
    given = {x.name: on[type(x.default)] for x in parameters if x.default is not None}
    return set(map(kind_of, mlx_lm.make_sampler(**given).stages))


@functools.cache
def made_by_the_servers_fields():
    kinds = set()
    for field, name in SERVER.names.items():
        if value := VALUES.get(ENTRIES[name].form):
            for others in {}, {"repetition_penalty": 1.5}:  # for repetition_normalized
                with contextlib.suppress(ValueError):
                    settings = Settings.read({"temperature": 0.5, **others, field: value}, SERVER)
                    stages = sampler_arguments(settings, SERVER, TOKENIZER)["stages"]
                    kinds.update(map(kind_of, stages))
    return kinds


@functools.cache
def models():
    config = transformers.AutoConfig.for_model(**CONFIG, vocab_size=SIZE, pad_token_id=EOS)
    return tiny_llama(vocab_size=SIZE), transformers.AutoModelForCausalLM.from_config(config)


@functools.cache
def vllm_settings():
    """That module by itself, since its package cannot be imported without vLLM."""
    with mock.patch.dict(sys.modules, {"tokensampler.vllm.tokenizers": mock.Mock()}):
        return runpy.run_path(str(Path(ts.__file__).with_name("vllm") / "settings.py"))


def under_run(stage):
    return kind_of(stage) in made_by_make_sampler()


def as_a_plain_sampler(stage):
    if stage is None:
        return takes_a_grammar(ts.Sampler.__call__)
    sampler, _ = parts(stage)
    if not accepts(sampler, mx.zeros((2, SIZE))):
        return False
    if sampler.needs_history:
        return "no history"
    return accepts(sampler, mx.zeros((1, SIZE))) or "fixed rows"


def in_mlx_lm(stage):
    sampler, keywords = parts(stage)
    model = models()[0], TokenizerWrapper(TOKENIZER)

    def both():
        pair = mlx_lm.generation_kwargs(sampler, prompt=PROMPT, **keywords)
        generate(*model, PROMPT, max_tokens=2, **pair)
        mlx_lm.batch_generate(*model, [PROMPT] * 2, sampler, max_tokens=2, **keywords)

    return accepts(both)


def in_transformers(stage):
    sampler, keywords = parts(stage)
    ids = torch.tensor([PROMPT] * 2)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return accepts(hf.generate, models()[1], sampler, inputs, max_new_tokens=2, **keywords)


def in_the_server(stage):
    # A request's grammar comes from its schema or its tools, and not from a sampling field.
    return stage is None or kind_of(stage) in made_by_the_servers_fields()


def in_vllm(stage):
    return accepts(vllm_settings()["write"], ts.Sampler(stages=[stage or GRAMMAR]))


def in_trl(stage):
    if stage is None:
        return takes_a_grammar(trl.attach)
    temperature = stage.value if isinstance(stage, ts.Temperature) else 1
    return accepts(_refuse_unscorable, parts(stage)[0], temperature)


def in_score(stage):
    sampler, keywords = parts(stage)
    score = functools.partial(sampler.score, tokens=[97], prompt=PROMPT)
    if not accepts(score, np.zeros((1, SIZE)), **keywords):
        return False
    if not accepts(score, torch.zeros(1, SIZE, requires_grad=True), **keywords):
        return "no gradient or `kept=`"
    return accepts(score, np.zeros((1, SIZE)), kept=[[97]]) or "no `kept=`"


def on_a_gpu(stage):
    chain = parts(stage)[0]._chain
    if stage is None or chain.controls:
        return "mask"
    return not any(program_for([plan]).lacking for plan in chain.plans)


COLUMNS = {
    "`run`": under_run,
    "`sampler=`": as_a_plain_sampler,
    "mlx-lm": in_mlx_lm,
    "transformers": in_transformers,
    "Server": in_the_server,
    "vLLM": in_vllm,
    "TRL": in_trl,
    "`score`": in_score,
    "GPU": on_a_gpu,
}


def table():
    """Stages with the same cells share a row, and the rows that work in most places come first."""
    labels = defaultdict(list)
    for label, stage in examples().items():
        cells = (column(stage) for column in COLUMNS.values())
        labels[tuple({True: "yes", False: "no"}.get(cell, cell) for cell in cells)].append(label)
    lines = [f"| | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|"]
    for cells in sorted(labels, key=lambda cells: cells.count("no")):
        lines.append(f"| {', '.join(labels[cells])} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page():
    text, count = TABLE.subn(table(), PAGE.read_text(encoding="utf-8"))
    assert count == 1, f"{PAGE.name} must hold the table's head once"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
