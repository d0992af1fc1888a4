"""Measure tokensampler, and print the results as the Markdown of docs/benchmarks.md."""

import argparse
import multiprocessing
import sys
import time

from benchmarks import machine, report, sections
from benchmarks.options import Options
from benchmarks.sections import SECTIONS


def parse() -> argparse.Namespace:
    listed = "\n".join(f"  {name:12}{section.title}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"sections:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="default: all")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    for name in arguments.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name!r}: choose from {', '.join(SECTIONS)}")
    return arguments


def main() -> int:
    arguments = parse()
    options, failed = Options(arguments.quick), []
    report.heading("Benchmark results", 1)
    machine.describe(" ".join(["python -m benchmarks", *sys.argv[1:]]), options)
    for name in arguments.sections or SECTIONS:
        report.heading(SECTIONS[name].title)
        start = time.perf_counter()
        # A process for each section, so that none inherits another's memory, threads or crash.
        process = multiprocessing.get_context("spawn").Process(
            target=sections.run, args=(SECTIONS[name], options)
        )
        process.start()
        process.join()
        if process.exitcode:
            report.paragraph("**A part of this section failed, so its figures are missing.**")
            failed.append(name)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
