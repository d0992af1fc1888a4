"""A draw from a real row, against every peer that has its stages."""

import numpy as np

import tokensampler as ts
from benchmarks import llama_cpp, machine, report
from benchmarks.contestants import NO_HISTORY, OURS, PEERS, ours, peer
from benchmarks.inputs import SETTINGS, USUAL, Feed, model_rows, text_like_history
from benchmarks.options import Options
from benchmarks.peers import Stages
from benchmarks.real_rows import XLMR
from benchmarks.report import NOT_RUN, at_least, microseconds, number
from benchmarks.timing import race

HISTORY = 2048
NARROWED = "llama.cpp, after a top-k"
LEADS = {  # over llama.cpp, at least
    "greedy": 12,
    "min_p=0.05": 12,
    USUAL: 10,
    "T=0.8": 60,
    "p=0.95": 45,
    "T=1.5, p=0.95": 12,
}
CHAINS = SETTINGS | {
    "T=0.8, typical 0.9": [ts.Temperature(0.8), ts.Typical(0.9)],
    "min_p=0.02, XTC": [ts.MinP(0.02), ts.XTC(0.5, 0.1)],
}
CHAINS_WITH_HISTORY = {
    f"a repetition penalty, {USUAL}": [ts.RepetitionPenalty(1.1), *SETTINGS[USUAL]],
    f"DRY, {USUAL}": [ts.DRY(0.8), *SETTINGS[USUAL]],
}


def main(options: Options) -> None:
    rows = model_rows(options, XLMR)
    feed, history = Feed(rows[::2]), text_like_history(rows, options.size(HISTORY, 32))
    names = [name for name in PEERS if name != "llama.cpp" or llama_cpp.available()]
    if "llama.cpp" not in names:
        report.paragraph(
            f"**llama.cpp is not in {llama_cpp.PREFIX}, so it is left out.** `make bench` installs "
            "it, or set `LLAMA_CPP_PREFIX`."
        )
    report.paragraph(
        "Our microseconds for one of xlm-roberta-base's rows, and how many times as long each peer "
        "takes. llama.cpp's time includes filling its candidate array. NumPy is a tuned sampler of "
        f"our own writing. mlx-lm runs on MLX's {machine.mlx_device()} back end, without its "
        f"loop's log-softmax. The last two lines have {len(history):,} tokens of history; there "
        "llama.cpp may first narrow the row with a top-k that changes nothing, if that is faster."
    )
    lines = []
    for chains, tokens in (CHAINS, NO_HISTORY), (CHAINS_WITH_HISTORY, history):
        for setting, stages in chains.items():
            seconds = _race(names, feed, stages, tokens, options.size(len(rows) // 2, 1))
            leads = [_lead(seconds, name, setting) for name in names]
            lines.append([setting, microseconds(seconds[OURS]), *leads])
    report.table(["Setting", "µs", *names], lines)


def _race(
    names: list[str], feed: Feed, stages: Stages, history: np.ndarray, count: int
) -> dict[str, float]:
    contestants = {OURS: ours(feed, stages, history)}
    contestants |= {name: able for name in names if (able := peer(name, feed, stages, history))}
    if len(history) and "llama.cpp" in names:
        # These edits only lower the tokens seen, so the 50 best afterwards are among these.
        narrowed = [ts.TopK(50 + len(np.unique(history))), *stages]
        contestants[NARROWED] = peer("llama.cpp", feed, narrowed, history)
    seconds = {name: timing.median for name, timing in race(contestants, count).items()}
    if NARROWED in seconds:
        seconds["llama.cpp"] = min(seconds["llama.cpp"], seconds[NARROWED])
    return seconds


def _lead(seconds: dict[str, float], name: str, setting: str) -> str:
    if name not in seconds:
        return NOT_RUN
    lead = seconds[name] / seconds[OURS]
    has_target = name == "llama.cpp" and setting in LEADS
    return at_least(lead, LEADS[setting]) if has_target else number(lead)
