"""python -m benchmarks.real_job TRAIN.jsonl TEST.jsonl [--arm NAME]... [--seed N]... [--time | --replay]

It writes benchmarks/results/real-job.json and real-job.svg, and skips the runs that the first already has.
"""

import argparse
from pathlib import Path

from benchmarks.real_job import report, runner
from benchmarks.real_job.job import RECIPE, Job
from sapwood.config.loader import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the job of examples/gsm8k in Sapwood and in TRL.")
    parser.add_argument("train", type=Path, help="GSM8K's train.jsonl, or its first lines")
    parser.add_argument("test", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--arm", action="append", choices=report.ARMS, help="default: both")
    parser.add_argument("--seed", action="append", type=int, choices=report.SEEDS, help="default: all")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--time", action="store_true", help="only time a few steps of each arm")
    only.add_argument("--replay", action="store_true", help="only compare their updates on the same rollouts")
    options = parser.parse_args()
    job = Job(options.train.resolve(), options.test.resolve(), seed=0, steps=load_recipe(RECIPE).steps)
    if options.time:
        runner.time_steps(job)
    elif options.replay:
        runner.replay_steps(job)
    else:
        runner.run_missing(job, options.arm or list(report.ARMS), options.seed or report.SEEDS)
    results = runner.load()
    if report.is_complete(results):
        report.plot(results, runner.RESULTS.with_suffix(".svg"))
        print(report.as_text(results))
    if "timing" in results:
        print(report.timing(results))
    if "replay" in results:
        print(report.agreement(results))


if __name__ == "__main__":
    main()
