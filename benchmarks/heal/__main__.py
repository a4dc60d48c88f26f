"""python -m benchmarks.heal: heal runs with planted faults, and sound ones.

Each run is saved as it ends, and only those that are missing are made. Delete the results to make them anew.
"""

import argparse
import json
import multiprocessing
import os
import sys
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.doctor.cases import HEALTHY, calibration_cases, scored_cases
from benchmarks.heal.report import scores, table
from benchmarks.heal.runner import FIXABLE, HealResult, run_case
from benchmarks.study.report import with_table
from sapwood.runs import atomic

FORMAT = 1
SET = 100  # of the doctor's cases, with seeds that nothing else uses
RESULTS = Path(__file__).parents[1] / "results" / "heal.json"
PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def load() -> list[HealResult]:
    runs = json.loads(RESULTS.read_text("utf-8"))["runs"] if RESULTS.exists() else []
    return TypeAdapter(list[HealResult]).validate_python(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--calibrate", action="store_true", help="use the environment that is never scored")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="runs at once")
    arguments = parser.parse_args()
    cases = calibration_cases() if arguments.calibrate else scored_cases(SET)
    results = [] if arguments.calibrate else load()
    done = {result.seed for result in results}
    cases = [case for case in cases if case.condition.label in (*FIXABLE, HEALTHY) and case.seed not in done]
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        for result in pool.imap_unordered(run_case, cases):
            print(result, file=sys.stderr, flush=True)
            results.append(result)
            results.sort(key=lambda run: run.seed)
            if not arguments.calibrate:
                stored = {"format": FORMAT, "runs": list(map(asdict, results))}
                atomic.write_text(RESULTS, json.dumps(stored) + "\n")
    if not arguments.calibrate:
        atomic.write_text(PAGE, with_table(PAGE.read_text("utf-8"), "heal", table(results)))
    if arguments.json:
        print(json.dumps({"faults": list(FIXABLE), **asdict(scores(results))}))
    else:
        print(table(results))


if __name__ == "__main__":
    main()
