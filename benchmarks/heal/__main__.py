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

from benchmarks.doctor.cases import HEALTHY, calibration, scored
from benchmarks.heal.running import MENDABLE, Outcome, outcome_of
from benchmarks.heal.scoring import scores, table
from benchmarks.study.report import with_table
from sapwood.runs import atomic

FORMAT = 1
SET = 100  # of the doctor's cases, with seeds that nothing else uses
RESULTS = Path(__file__).parents[1] / "results" / "heal.json"
PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def load() -> list[Outcome]:
    runs = json.loads(RESULTS.read_text("utf-8"))["runs"] if RESULTS.exists() else []
    return TypeAdapter(list[Outcome]).validate_python(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--calibrate", action="store_true", help="use the environment that is never scored")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="runs at once")
    arguments = parser.parse_args()
    cases, outcomes = (calibration(), []) if arguments.calibrate else (scored(SET), load())
    done = {outcome.seed for outcome in outcomes}
    cases = [case for case in cases if case.plant.label in (*MENDABLE, HEALTHY) and case.seed not in done]
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        for outcome in pool.imap_unordered(outcome_of, cases):
            outcomes = sorted([*outcomes, outcome], key=lambda one: one.seed)
            print(outcome, file=sys.stderr, flush=True)
            if not arguments.calibrate:
                atomic.write_text(
                    RESULTS, json.dumps({"format": FORMAT, "runs": list(map(asdict, outcomes))}) + "\n"
                )
    if not arguments.calibrate:
        atomic.write_text(PAGE, with_table(PAGE.read_text("utf-8"), "heal", table(outcomes)))
    print(
        json.dumps({"faults": list(MENDABLE), **asdict(scores(outcomes))})
        if arguments.json
        else table(outcomes)
    )


if __name__ == "__main__":
    main()
