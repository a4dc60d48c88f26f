"""python -m benchmarks.seeded record|compare FILE [CASE...]: does a change leave every algorithm as it was?

Record before the change, and compare after it. They must agree to the last bit, so use one machine.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks.seeded.cases import CASES
from benchmarks.seeded.results import differences, run

TOLERANCE = 1e-4  # for the few cases that cannot be exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    unknown = set(arguments.cases) - set(CASES)
    if unknown:
        parser.error(f"there is no case {min(unknown)}. The cases are: {' '.join(CASES)}")
    torch.set_num_threads(1)  # the order of a sum depends on the number of threads
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SAPWOOD_CACHE"] = cache  # a cached `tiny` would hide a change in its warm start
        command = record if arguments.command == "record" else compare
        command(arguments.file, arguments.cases)


def record(path: Path, names: list[str]) -> None:
    """Adds to the cases that the file has."""
    recorded = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        started = time.perf_counter()
        recorded[name] = run(CASES[name])
        path.write_text(json.dumps(recorded) + "\n")
        norms = [part["metrics"]["grad_norm"] for part in recorded[name].values() if "metrics" in part]
        print(f"{name}: {time.perf_counter() - started:.1f} s, gradient norms {norms}", flush=True)
        if not any(norms):
            print(f"{name} has no gradient, so it would miss a change in the update.", file=sys.stderr)


def compare(path: Path, names: list[str]) -> None:
    recorded = json.loads(path.read_text())
    changed = []
    for name in names:
        case = CASES[name]
        try:
            found = list(differences(recorded[name], run(case), 0.0 if case.exact else TOLERANCE))
        except Exception:  # the other cases may tell more about the cause
            found = [traceback.format_exc(limit=-3)]
        if found:
            changed.append(name)
            print(f"{name}: {len(found)} differences. The first: {found[0]}", flush=True)
    print(f"{len(names) - len(changed)} of {len(names)} cases are the same.")
    if changed:
        sys.exit(f"Changed: {' '.join(changed)}")


if __name__ == "__main__":
    main()
