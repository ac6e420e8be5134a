"""Runs the contenders in turn, each in fresh processes, and prints a Markdown table."""

import argparse
import statistics
from collections import defaultdict
from fnmatch import fnmatch
from importlib.metadata import version

import shoal
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Measurement, measure
from benchmarks.workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--precisions", nargs="+", choices=["bf16", "fp32"], default=["bf16", "fp32"]
    )
    parser.add_argument("--only", nargs="+", default=["*"], help=f"patterns of {list(CONTENDERS)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=1, help="times that each contender runs")
    parser.add_argument("--clip-norm", type=float)
    return parser.parse_args()


def table(runs: dict[str, list[Measurement]]) -> str:
    seconds = {
        name: statistics.median(each for run in rounds for each in run.seconds)
        for name, rounds in runs.items()
    }
    peaks = {name: statistics.median(run.peak_bytes for run in runs[name]) for name in runs}
    lines = [
        "| | Step, ms | Speed over the fastest peer | Peak, MiB | Memory over the leanest peer "
        "| Growth, MiB | Loss |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, rounds in runs.items():
        stage = CONTENDERS[name].stage
        peers = [
            each for each in runs if CONTENDERS[each].is_peer and CONTENDERS[each].stage == stage
        ]
        speed = memory = ""
        if peers and name not in peers:
            speed = f"{min(seconds[peer] for peer in peers) / seconds[name]:.2f}x"
            memory = f"{peaks[name] / min(peaks[peer] for peer in peers):.2f}"
        after = rounds[0].bytes_after_step
        growth = (after[-1] - after[len(after) // 10]) / 2**20
        lines.append(
            f"| {name} | {seconds[name] * 1000:.0f} | {speed} | {peaks[name] / 2**20:.0f} | "
            f"{memory} | {growth:.0f} | {rounds[0].loss:.3f} |"
        )
    return "\n".join(lines)


def main() -> None:
    options = parse()
    names = [name for name in CONTENDERS if any(fnmatch(name, each) for each in options.only)]
    print(f"{options.ranks} ranks, torch {version('torch')}, clip_norm {options.clip_norm}")
    for model in options.models:
        for precision in options.precisions:
            runs: dict[str, list[Measurement]] = defaultdict(list)
            for name in names * options.rounds:
                job = (name, model, precision, options.clip_norm, options.steps)
                runs[name].append(shoal.launch(measure, options.ranks, *job)[0])
            print(f"\n### {model}, {precision}\n\n{table(runs)}", flush=True)


if __name__ == "__main__":
    main()
