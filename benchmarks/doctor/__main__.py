"""python -m benchmarks.doctor: train runs with planted faults, and score the doctor on them.

A set of runs is scored by one version of the detectors. Once they have changed, this trains a new set.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
from dataclasses import asdict
from pathlib import Path

import sapwood
from benchmarks.doctor.cases import Case, calibration_cases, scored_cases
from benchmarks.doctor.report import RunResult, diagnose_case, scores, table
from benchmarks.doctor.runner import train_case
from benchmarks.study.report import with_table
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.runs import atomic

FORMAT = 1
RESULTS = Path(__file__).parents[1] / "results" / "doctor.json"
PAGE = Path(__file__).parents[2] / "docs" / "results.md"
# The source that decides the findings.
_DETECTOR_SOURCES = (
    "doctor/detectors/*.py",
    "doctor/tallies/*.py",
    "doctor/chains.py",
    "doctor/run_stats.py",
    "doctor/diagnosis.py",
    "logs/own_runs.py",
    "logs/episodes.py",
    "logs/dialects.py",
    "stats/trends.py",
    "stats/intervals.py",
    "stats/rewards.py",
    "verifiers/extraction.py",
    "verifiers/answers.py",
)


def detectors_digest() -> str:
    source = Path(sapwood.__file__).parent
    files = [file for pattern in _DETECTOR_SOURCES for file in sorted(source.glob(pattern))]
    return digest([file.read_text("utf-8") for file in files])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--calibrate", action="store_true", help="use the environment that is never scored")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="runs at once")
    arguments = parser.parse_args()
    last = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {"set": 0, "detectors": ""}
    detectors = detectors_digest()
    # Detectors that have changed may have been fitted to the last set, so they get new seeds.
    number = last["set"] if last["detectors"] == detectors else last["set"] + 1
    cases = calibration_cases() if arguments.calibrate else scored_cases(number)
    runs = _run_cases(cases, arguments.workers)
    results = {"format": FORMAT, "set": number, "detectors": detectors, **asdict(scores(runs))}
    if not arguments.calibrate:
        atomic.write_text(RESULTS, json.dumps(results | {"runs": [asdict(run) for run in runs]}) + "\n")
        atomic.write_text(PAGE, with_table(PAGE.read_text("utf-8"), "doctor", table(runs)))
    print(json.dumps(results) if arguments.json else table(runs))


def _run_cases(cases: list[Case], workers: int) -> list[RunResult]:
    os.environ["OMP_NUM_THREADS"] = "1"
    folders = []
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        for folder in pool.imap(functools.partial(train_case, runs=cache_folder("doctor")), cases):
            folders.append(folder)
            print(f"{len(folders)} of {len(cases)} runs trained", file=sys.stderr)
    return list(map(diagnose_case, cases, folders))


if __name__ == "__main__":
    main()
