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
from benchmarks.doctor.cases import Case, calibration, scored
from benchmarks.doctor.running import trained
from benchmarks.doctor.scoring import Verdict, judged, scores, table
from benchmarks.study.report import with_table
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.runs import atomic

FORMAT = 1
RESULTS = Path(__file__).parents[1] / "results" / "doctor.json"
PAGE = Path(__file__).parents[2] / "docs" / "results.md"
_FROZEN = """\
doctor/detectors/*.py doctor/tallies/*.py doctor/cha*.py doctor/diagnosis.py logs/own_runs.py logs/episodes.py
logs/dialects.py stats/trends.py stats/intervals.py verifiers/extraction.py verifiers/answers.py""".split()


def detectors_digest() -> str:
    source = Path(sapwood.__file__).parent
    return digest([file.read_text("utf-8") for pattern in _FROZEN for file in sorted(source.glob(pattern))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--calibrate", action="store_true", help="use the environment that is never scored")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="runs at once")
    arguments = parser.parse_args()
    last = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {"set": 0, "detectors": ""}
    number = last["set"] + (last["detectors"] != detectors_digest())
    verdicts = _verdicts(calibration() if arguments.calibrate else scored(number), arguments.workers)
    results = {"format": FORMAT, "set": number, "detectors": detectors_digest(), **asdict(scores(verdicts))}
    if not arguments.calibrate:
        atomic.write_text(RESULTS, json.dumps(results | {"runs": [asdict(v) for v in verdicts]}) + "\n")
        atomic.write_text(PAGE, with_table(PAGE.read_text("utf-8"), "doctor", table(verdicts)))
    print(json.dumps(results) if arguments.json else table(verdicts))


def _verdicts(cases: list[Case], workers: int) -> list[Verdict]:
    os.environ["OMP_NUM_THREADS"] = "1"
    folders = []
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        for folder in pool.imap(functools.partial(trained, runs=cache_folder("doctor")), cases):
            folders.append(folder)
            print(f"{len(folders)} of {len(cases)} runs trained", file=sys.stderr)
    return list(map(judged, cases, folders))


if __name__ == "__main__":
    main()
