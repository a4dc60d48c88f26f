"""python -m benchmarks.ray_workers: episodes a second on 1 and on 8 Ray workers, with slow tools."""

import json
import logging
import tempfile
from pathlib import Path

from benchmarks.study.design import LATENCY
from benchmarks.study.starts import tiny_from
from benchmarks.study.studies import TINY
from sapwood.train import StepReport, train

EPISODES_PER_WORKER = 4
SEARCH_SECONDS = 0.5
STEPS = 3


def episodes_a_second(workers: int, model: str) -> float:
    """Measure the throughput over whole steps of 256 episodes, with their updates."""
    settings = {
        "steps": STEPS,
        "model.name": model,
        "eval.tasks": 0,
        "algorithm.tasks_per_step": 32,
        "env.name": f"{LATENCY}:SlowDirectory",
        "env.median": SEARCH_SECONDS,
        "env.spread": 0,
        "cluster": {
            "env_workers": workers,
            "episodes_per_worker": EPISODES_PER_WORKER,
            "object_store_gb": 0.1,
        },
    }
    reports: list[StepReport] = []
    with tempfile.TemporaryDirectory() as folder:
        train("quickstart", overrides=settings, out=Path(folder, "run"), on_step=reports.append)
    episodes = sum(report.metrics["episodes/count"] or 0 for report in reports)
    seconds = sum(report.metrics["time/step"] or 0 for report in reports)
    return episodes / seconds


if __name__ == "__main__":
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    model = tiny_from("quickstart", TINY, (0.25, 0.35))()
    on_one = episodes_a_second(1, model)
    on_eight = episodes_a_second(8, model)
    rates = {"one": on_one, "eight": on_eight, "ratio": on_eight / on_one}
    print(json.dumps({name: round(value, 2) for name, value in rates.items()}))
