"""Runs the contenders in turn, each in fresh processes, and prints a Markdown table."""

import argparse
import statistics
from collections import defaultdict
from fnmatch import fnmatch
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product

import shoal
from benchmarks.contenders import Contender, Setting
from benchmarks.measure import Measurement, measure, medians
from benchmarks.suites import SUITES
from benchmarks.workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--suite", nargs="+", choices=SUITES, default=["zero"], help="sets the next defaults"
    )
    parser.add_argument("--models", nargs="+", choices=WORKLOADS)
    parser.add_argument("--precisions", nargs="+", choices=["bf16", "fp32"])
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of contenders' names")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=1, help="times that each contender runs")
    parser.add_argument("--clip-norm", type=float)
    return parser.parse_args()


def table(runs: dict[str, list[Measurement]], contenders: dict[str, Contender]) -> str:
    times, peaks = medians(runs)
    lines = [
        "| | Step, ms | Speed over the fastest peer | Peak, MiB | Memory over the leanest peer "
        "| Growth, MiB | Idle | Loss |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, rounds in runs.items():
        league = contenders[name].league
        peers = [
            each for each in runs if contenders[each].is_peer and contenders[each].league == league
        ]
        speed = memory = ""
        if peers and name not in peers:
            speed = f"{min(times[peer] for peer in peers) / times[name]:.2f}x"
            memory = f"{peaks[name] / min(peaks[peer] for peer in peers):.2f}"
        idle = statistics.median(each for run in rounds for each in run.idle)
        after = rounds[0].bytes_after_step
        growth = (after[-1] - after[len(after) // 10]) / 2**20
        lines.append(
            f"| {name} | {times[name]:.0f} | {speed} | {peaks[name]:.0f} | "
            f"{memory} | {growth:.0f} | {idle:.0%} | {rounds[0].loss:.3f} |"
        )
    return "\n".join(lines)


def run(key: str, options: argparse.Namespace) -> None:
    suite = SUITES[key]
    names = [name for name in suite.contenders if any(fnmatch(name, e) for e in options.only)]
    if not find_spec("deepspeed") and any("deepspeed" in name for name in names):
        print("DeepSpeed is not installed, so its rows are missing.")
        names = [name for name in names if "deepspeed" not in name]
    ranks = options.ranks or suite.ranks
    for model, precision in product(
        options.models or suite.models, options.precisions or suite.precisions
    ):
        runs: dict[str, list[Measurement]] = defaultdict(list)
        for name in names * options.rounds:
            setting = Setting(WORKLOADS[model], precision, options.clip_norm)
            job = suite.contenders[name].prepare, setting, options.steps, suite.data_rank
            runs[name].append(shoal.launch(measure, ranks, *job)[0])
        print(f"\n### {key}: {model}, {precision}, {ranks} ranks\n")
        print(table(runs, suite.contenders), flush=True)


def main() -> None:
    options = parse()
    print(f"torch {version('torch')}, clip_norm {options.clip_norm}")
    for key in options.suite:
        run(key, options)


if __name__ == "__main__":
    main()
