"""python -m benchmarks.task_files: seconds to read and split 100,000 tasks of 40 words each."""

import csv
import json
import random
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

from sapwood.train import dry_run

TASKS = 100_000
WORDS = 40
VOCABULARY = 20_000


def main() -> None:
    rng = random.Random(0)
    words = [f"word{n}" for n in range(VOCABULARY)]
    rows = [{"question": " ".join(rng.choices(words, k=WORDS)), "answer": f"{n:06d}"} for n in range(TASKS)]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), Path(scratch, "tasks.parquet"))
        with Path(scratch, "tasks.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *map(dict.values, rows)])
        for path in sorted(Path(scratch).iterdir()):
            started = time.perf_counter()
            dry_run("math", overrides={"env.tasks": str(path)})
            print(f"{path.name}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
