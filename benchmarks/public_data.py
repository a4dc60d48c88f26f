"""python -m benchmarks.public_data FOLDER: `check` and the math verifier on published data sets.

FOLDER holds the files named below, as their publishers give them.
"""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sapwood import verifiers
from sapwood.train import check

SOLUTIONS = "gsm8k/model-solutions-first400.jsonl"
TASKS = {
    "math": {"env.tasks": "gsm8k/test.jsonl"},
    "code": {"env.tasks": "humaneval/HumanEval.jsonl"},
    "sql": {"env.tasks": "text2sql/world_1-de.jsonl", "env.database": "text2sql/world_1-de.sqlite"},
    "search": {"env.tasks": "hotpotqa/hotpotqa_sample.json"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    results = {"math_verifier": agreement(folder / SOLUTIONS)}
    for recipe, files in TASKS.items():
        started = time.monotonic()
        report = check(recipe, overrides={key: str(folder / file) for key, file in files.items()})
        results[recipe] = asdict(report) | {"seconds": time.monotonic() - started}
    print(json.dumps(results, indent=2))


def agreement(path: Path) -> dict[str, Any]:
    """Compare the math verifier with the publisher's label, right or wrong, on each model's solution."""
    verdicts = [
        (verifiers.math(attempt["solution"], row["ground_truth"]).success == 1, attempt["is_correct"])
        for row in map(json.loads, path.read_text(encoding="utf-8").splitlines())
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    return {
        "solutions": len(verdicts),
        "agreed": sum(ours == theirs for ours, theirs in verdicts),
        "wrongly_accepted": verdicts.count((True, False)),
        "wrongly_rejected": verdicts.count((False, True)),
    }


if __name__ == "__main__":
    main()
