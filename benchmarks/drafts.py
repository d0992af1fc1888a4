"""How often a seed's token survives a change of scores, as a draft needs. Nothing is timed."""

import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.draft_acceptance import PROMPTS, TARGET, share
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM

SETTINGS = {
    "T=0.7, p=0.9": {"temperature": 0.7, "top_p": 0.9},
    "T=1": {"temperature": 1.0},
}


def main(options: Options) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tokensampler import hf

    names = options.size(TARGET, SMOLLM), SMOLLM
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names]
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[: options.size(8, 2)]]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    length, seeds = options.size((40, 8), (2, 1))
    writer = ts.Sampler(temperature=0.8, min_tokens=length, end_tokens=[tokenizer.eos_token_id])
    texts = hf.generate(models[0], writer.replace(seed=0), **inputs, max_new_tokens=length)
    seen = torch.nn.functional.pad(inputs["attention_mask"], (0, length), value=1)
    places = (seen.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        target, draft = (
            model(texts, attention_mask=seen, position_ids=places).logits[:, -length - 1 :].numpy()
            for model in models
        )

    report.heading("Verifying drafts")
    report.paragraph(
        f"{names[1].split('/')[1]} drafts for {names[0].split('/')[1]}, in float32. At each of the "
        f"first {length} positions of the target's answers to {len(chats)} chat prompts, one token "
        f"is drafted and verified with each of {seeds} seeds. ± is the standard error over the "
        "prompts."
    )
    header = ["Setting", "Accepted as the seed's own token", "Accepted with `draft_scores`"]
    lines = []
    for name, settings in SETTINGS.items():
        sampler = ts.Sampler(**settings)
        counts = [_accepted(sampler, *pair, seeds) for pair in zip(target, draft, strict=True)]
        lines.append([name, *(share([(own[i], length * seeds) for own in counts]) for i in (0, 1))])
    report.table(header, lines)

    report.heading("How often a seed's token moves", 3)
    report.paragraph(
        "On the same scores and seeds at T=1: the share of draws in which the changed scores give "
        "another token. The least possible is the total variation. One word is the usual search "
        "of a CDF, and Gumbel-max takes a word for each token."
    )
    rounded = torch.from_numpy(target).bfloat16().float().numpy()
    changes = {"rounded to bfloat16": rounded, "the draft model's": draft}
    header = ["Changed scores", "Least possible", "One word", "Ours", "Gumbel-max"]
    report.table(header, ([name, *_moved(target, other, seeds)] for name, other in changes.items()))


def _moved(scores: np.ndarray, changed: np.ndarray, seeds: int) -> list[str]:
    rng, sampler, shares = np.random.default_rng(0), ts.Sampler(), []
    for stream, index in enumerate(np.ndindex(scores.shape[:-1])):
        both = np.stack([scores[index], changed[index]])
        probs, words = sampler.probs(both), rng.random(seeds)
        repeated = np.broadcast_to(both[:, None], (2, seeds, both.shape[-1]))
        pairs = (
            [np.searchsorted(cdf, words) for cdf in probs.cumsum(axis=1)],
            sampler.draw(repeated, seed=[range(seeds)], stream=stream).token,
            (repeated + rng.gumbel(size=repeated.shape[1:])).argmax(axis=-1),
        )
        shares.append([abs(probs[0] - probs[1]).sum() / 2, *(np.mean(a != b) for a, b in pairs)])
    return [f"{share:.1%}" for share in np.mean(shares, axis=0)]


def _accepted(sampler: ts.Sampler, target: np.ndarray, draft: np.ndarray, seeds: int) -> list[int]:
    counts = [0, 0]
    for t, seed in np.ndindex(len(target) - 1, seeds):
        generation = sampler.start(seed=seed, stream=t)
        drafted = [generation.fork().step(draft[t])]
        for rule, others in enumerate((None, draft[t : t + 1])):
            ids = generation.fork().verify(drafted, target[t : t + 2], draft_scores=others)
            counts[rule] += len(ids) - 1
    return counts
