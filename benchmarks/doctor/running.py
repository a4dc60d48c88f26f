"""Training the cases. A finished run keeps its episodes and metrics, and loses its recipe and weights."""

import contextlib
import json
import logging
import os
import shutil
from pathlib import Path
from unittest import mock

from benchmarks.doctor.cases import ENVS, Case, Settings
from benchmarks.doctor.envs import NOT_YET
from sapwood import RunError
from sapwood.config.loader import load_recipe
from sapwood.core.digest import digest
from sapwood.core.user_code import source_digest
from sapwood.runtime.lifecycle import open_run
from sapwood.train import train


def folder_of(case: Case, runs: Path) -> Path:
    """Its name tells the doctor nothing."""
    settings = json.dumps(case.settings, sort_keys=True).replace(json.dumps(str(ENVS))[1:-1], "")
    return runs / digest(
        settings, case.plant.start, case.plant.onset, case.plant.mismatched, source_digest(ENVS)
    )


def with_model(case: Case) -> Settings:
    """Its settings, from a `tiny` that has never met the fault."""
    from sapwood.runtime.tiny_cache import tiny_model

    with open_run(load_recipe("quickstart", {**case.world.sound, "model.name": "tiny"})) as sound:
        model = tiny_model(sound, case.plant.start)
    return {"model.name": str(model), "learner.lr": 3e-4, "doctor.live": False, **case.settings}


def trained(case: Case, runs: Path) -> Path:
    from sapwood.learn.learner import Learner

    if (folder := folder_of(case, runs)).exists():
        return folder
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    settings = with_model(case)
    shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
    scale = 0.5 if case.plant.mismatched else 1.0

    def plant_in_time(done: int) -> None:
        os.environ[NOT_YET] = "1" * (done + 1 < case.plant.onset)

    plant_in_time(0)
    with (
        mock.patch(
            "sapwood.train.learner.Learner", lambda *given: Learner(*given[:2], scale * given[2], *given[3:])
        ),
        contextlib.suppress(RunError),  # a run that stops is diagnosed as it stands
    ):
        train("quickstart", overrides=settings, out=draft, on_step=lambda report: plant_in_time(report.step))
    (draft / "recipe.yaml").unlink()
    for weights in ("model", "checkpoints"):
        shutil.rmtree(draft / weights, ignore_errors=True)
    return draft.rename(folder)
