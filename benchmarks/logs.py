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


def timed(path: Path) -> dict[str, Any]:
    """The whole command, as a user waits for it."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "sapwood", "doctor", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        diagnosis = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    findings = [f"{f['severity']} {f['id']}, step {f['onset_step']}" for f in diagnosis["findings"]]
    figures = {"seconds": round(time.perf_counter() - started, 2), "peak_mb": usage.ru_maxrss // 1000}
    return {"log": path.name, "episodes": diagnosis["episodes"], **figures, "findings": findings}


def grown(path: Path) -> Path:
    """A real run, with its steps repeated under new task ids. Short episodes cost the most for their size."""
    train("quickstart", overrides={"model.name": "tiny", "steps": 10}, out=path)
    folder, size, step = RunFolder(path), 0, 0
    text = "".join(file.read_text("utf-8") for file in folder.step_episodes().values())
    while size < GIGABYTE:
        step += 1
        size += folder.episodes_path(step).write_text(text.replace('"train-', f'"train-{step}-'), "utf-8")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for path in sorted(parser.parse_args().folder.glob("*/*")):
        print(json.dumps(timed(path)), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, or the doctor's peak would count the memory that it was forked from.
        code = "import sys; from benchmarks.logs import Path, grown; grown(Path(sys.argv[1]))"
        subprocess.run([sys.executable, "-c", code, run := Path(scratch, "gigabyte")], check=True)
        print(json.dumps(timed(run)))


if __name__ == "__main__":
    main()
