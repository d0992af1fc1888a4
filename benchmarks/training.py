"""A step of TRL's GRPOTrainer with the sampler attached, against stock TRL."""

import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import huggingface_hub.constants
import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import report
from benchmarks.options import Options
from benchmarks.report import at_most, number
from tokensampler.trl import attach

# TRL reports each trainer that it makes. The Hub's library may have read the environment by now.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

CUTS = {"k=512, p=0.9": {"top_k": 512, "top_p": 0.9}, "p=0.9": {"top_p": 0.9}}
ROWS, LENGTH = 4, 12


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def main(options: Options) -> None:
    size, rounds = options.size((151_936, 2), (1_000, 1))
    report.paragraph(
        f"TRL's GRPOTrainer with and without `attach`, in bfloat16, on a random Llama of one layer "
        f"and {size:,} ids, with {ROWS} rollouts of {LENGTH} tokens a step. Each run is a process "
        "of its own. The time is that of its second step, and the memory is its peak."
    )
    header = "Cuts", "Stock, s", "Attached, s", "Ratio", "Stock, GiB", "Attached, GiB", "Ratio"
    report.table(header, (_line(*case, size, rounds) for case in CUTS.items()))


def _line(name: str, cuts: dict[str, float], size: int, rounds: int) -> list[str]:
    runs = [[_alone(cuts, size, attached) for attached in (False, True)] for _ in range(rounds)]
    line = [name]
    for (stock, ours), target in zip(np.median(runs, axis=0).T, (1.1, 1.15), strict=True):
        ratio = at_most(ours / stock, target if "top_k" in cuts else None)
        line += [number(stock), number(ours), ratio]
    return line


def _alone(*arguments: object) -> tuple[float, float]:
    """In a forked process, which has a peak of its own and need not import TRL again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_train, *arguments).result()


def _train(cuts: dict[str, float], size: int, attached: bool) -> tuple[float, float]:
    """The seconds of a step, and the peak GiB."""
    warnings.simplefilter("ignore")
    words = Tokenizer(models.WordLevel({"<end>": 0, "a": 1}, unk_token="a"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=size, num_hidden_layers=1, initializer_range=0.5, **sizes)
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = GRPOConfig(
            folder,
            max_steps=2,
            per_device_train_batch_size=ROWS,
            num_generations=ROWS,
            max_completion_length=LENGTH,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            **cuts,
        )
        trainer = GRPOTrainer(
            LlamaForCausalLM(config),
            reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
            args=args,
            train_dataset=Dataset.from_dict({"prompt": ["a", "a"]}),
            processing_class=tokenizer,
            callbacks=[watch],
        )
        if attached:
            attach(trainer)
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return watch.ends[1] - watch.ends[0], peak / (2**30 if sys.platform == "darwin" else 2**20)
