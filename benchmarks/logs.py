"""python -m benchmarks.logs FOLDER: the doctor on each log in FOLDER/*/, and on a gigabyte of episodes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from sapwood.runs.folder import RunFolder
from sapwood.train import train

GIGABYTE = 10**9


def time_doctor(path: Path) -> dict[str, Any]:
    """Time the whole command, as a user waits for it."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "sapwood", "doctor", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        diagnosis = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    return {
        "log": path.name,
        "episodes": diagnosis["episodes"],
        "seconds": round(seconds, 2),
        "peak_mb": usage.ru_maxrss // 1000,
        "findings": [
            f"{finding['severity']} {finding['id']}, step {finding['onset_step']}"
            for finding in diagnosis["findings"]
        ],
    }


def write_large_run(path: Path) -> None:
    """Train a real run, and repeat its steps under new task ids until they fill a gigabyte."""
    # Its episodes are short, which costs the doctor the most for their size.
    train("quickstart", overrides={"model.name": "tiny", "steps": 10}, out=path)
    folder = RunFolder(path)
    text = "".join(file.read_text("utf-8") for file in folder.step_episodes().values())
    size = 0
    step = 0
    while size < GIGABYTE:
        step += 1
        size += folder.episodes_path(step).write_text(text.replace('"train-', f'"train-{step}-'), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for path in sorted(parser.parse_args().folder.glob("*/*")):
        print(json.dumps(time_doctor(path)), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, or the doctor's peak would count the memory that it was forked from.
        code = "import sys; from benchmarks import logs; logs.write_large_run(logs.Path(sys.argv[1]))"
        run = Path(scratch, "gigabyte")
        subprocess.run([sys.executable, "-c", code, run], check=True)
        print(json.dumps(time_doctor(run)))


if __name__ == "__main__":
    main()
