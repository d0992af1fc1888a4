"""Measure tokensampler against its peers, and print the results as Markdown.

A run of the headline section with every peer also draws docs/speed.svg.
"""

import argparse
import importlib
import sys
import time

from benchmarks.options import PEERS, Options

SECTIONS = {
    "headline": "the common settings, against one max pass and every peer",
    "routes": "the calls that loops make, as multiples of the bare call",
    "sweep": "every kind of row, type and batch size, against llama.cpp and NumPy",
    "overhead": "a call on a short row, from NumPy, torch and MLX",
    "threads": "one thread against two on a large batch",
    "scaling": "time and memory at ten times the size, and over a million calls",
    "stages": "each further stage, against the peers that have it",
    "categorical": "many draws from one row",
    "metal_host": "the Python that builds a lazy Metal call, with the kernels stubbed",
    "rollouts": "scoring written tokens, against transformers",
    "training": "a step of TRL's GRPOTrainer with the sampler attached, against stock TRL",
    "grammar": "JSON under five schemas: whether it is valid, and the cost of a step",
    "tools": "a grammar for 40 tools, a step of free text, and 50 calls of a small model",
    "reasoning": "a step with Thinking, RepetitionLimit, 1,000 phrases, and everything on",
    "mlx_lm_loop": "a token through mlx-lm's loop, beside its own sampler",
    "drafts": "how many drafted tokens verify accepts, on real models",
    "decode": "the sampler's share of a real transformers run",
    "drop_in": "mlx_lm.server with and without `tokensampler run`",
    "server": "tokens a second under load, against mlx_lm.server",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:13}{text}" for name, text in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="default: all")
    parser.add_argument(
        "--peers", default=",".join(PEERS), help="with commas, or 'none' (default: %(default)s)"
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="only the cases with this in their name"
    )
    parser.add_argument("--quick", action="store_true", help="only check that it all runs")
    arguments = parser.parse_args()
    arguments.peers = [] if arguments.peers == "none" else arguments.peers.split(",")
    for kind, given, known in (
        ("section", arguments.sections, SECTIONS),
        ("peer", arguments.peers, PEERS),
    ):
        for name in given:
            if name not in known:
                parser.error(f"there is no {kind} {name!r}: choose from {', '.join(known)}")
    return arguments


def main() -> None:
    arguments = parse()

    import torch  # only now, so that --help is quick

    import tokensampler as ts
    from benchmarks import llama_cpp, machine, report

    if "llama.cpp" in arguments.peers and not llama_cpp.available():
        arguments.peers.remove("llama.cpp")
        report.paragraph(
            f"**llama.cpp is not in {llama_cpp.PREFIX}, so it is left out and no chart is drawn.** "
            "`make bench` installs it, or set `LLAMA_CPP_PREFIX`."
        )
    peers = tuple(name for name in PEERS if name in arguments.peers)
    options = Options(arguments.quick, peers, arguments.only)
    torch.set_num_threads(1)
    ts.set_num_threads(1)
    machine.describe(options)
    for name in arguments.sections or SECTIONS:
        start = time.perf_counter()
        importlib.import_module(f"benchmarks.{name}").main(options)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
