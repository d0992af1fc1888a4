"""How many tokens mlx-lm takes from a draft model, with our sampler and with its own.

    python -m benchmarks.draft_acceptance

It counts tokens and times nothing, so a busy machine gives the same table.
"""

import argparse
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.sample_utils import make_sampler as stock_sampler

from tokensampler.mlx_lm import generation_kwargs, make_sampler

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Give me a recipe for lentil soup.",
    "Write a Python function that merges two sorted lists.",
    "Plan a weekend in Lisbon.",
    "Write a poem about the first day of winter.",
    "What should I consider before adopting a dog?",
    "Describe how a bicycle's gears work.",
]
SAMPLERS: dict[str, Callable[[float], dict[str, Any]]] = {
    "tokensampler": lambda temperature: generation_kwargs(make_sampler(temperature)),
    "mlx-lm": lambda temperature: {"sampler": stock_sampler(temperature)},
}


def load(name: str) -> tuple[Any, Any]:
    model, tokenizer = mlx_lm.load(name)
    model.set_dtype(mx.float32)
    return model, tokenizer


def share(counts: list[tuple[int, int]]) -> str:
    """Tokens from the draft, of all tokens, with the ratio's standard error over the prompts."""
    drafted, written = np.array(counts).T
    ratio = drafted.sum() / written.sum()
    error = (drafted - ratio * written).std(ddof=1) / np.sqrt(len(counts)) / written.mean()
    return f"{drafted.sum()} of {written.sum()} ({ratio:.0%} ± {error:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.7, 1.0])
    parser.add_argument("--num-draft-tokens", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()
    model, tokenizer = load(args.model)
    draft, _ = load(args.draft_model)

    def count(seed: int, kwargs: dict[str, Any]) -> tuple[int, int]:
        messages = [{"role": "user", "content": PROMPTS[seed]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        kwargs |= {"draft_model": draft, "num_draft_tokens": args.num_draft_tokens}
        mx.random.seed(seed)
        responses = mlx_lm.stream_generate(model, tokenizer, prompt, args.max_tokens, **kwargs)
        from_draft = [response.from_draft for response in responses]
        return sum(from_draft), len(from_draft)

    print(f"| Temperature | {' | '.join(SAMPLERS)} |\n|---|---|---|")
    for temperature in args.temperatures:
        cells = [
            share([count(seed, make(temperature)) for seed in range(len(PROMPTS))])
            for make in SAMPLERS.values()
        ]
        print(f"| {temperature} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
