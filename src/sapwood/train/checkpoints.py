"""Saving and restoring a trainer. The schedule, the data order and every draw follow from the step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sapwood.core.errors import InputError
from sapwood.learn.replica import Stored
from sapwood.runs.folder import INHERITED
from sapwood.runs.records import read_versioned, to_json
from sapwood.train.course import Course
from sapwood.train.trainer import Trainer

FORMAT = 1
_MEND = "Move that checkpoint away to resume from the one before."


@dataclass(frozen=True)
class _State:
    format: int
    step: int
    policy_version: int
    skipped_in_a_row: int
    stage: int = 0
    pieces: dict[str, Any] = field(default_factory=dict)  # of those that keep state, by their key
    dealt: int = 0  # tasks, if play goes on through updates


def save_checkpoint(folder: Path, trainer: Trainer, step: int) -> None:
    for name, tensors in _files(trainer, trainer.learner.replica.stored()).items():
        save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, folder / name)
    policy, skipped = trainer.learner.policy, trainer.learner.optimiser.skipped_in_a_row
    state = _State(
        FORMAT, step, policy.version, skipped, trainer.stage.index, trainer.state, trainer.supply.dealt
    )
    (folder / "state.json").write_text(to_json(state), encoding="utf-8")


def restore_checkpoint(folder: Path, course: Course) -> None:
    state = read_versioned(_State, folder / "state.json", FORMAT, _MEND)
    if (folder / INHERITED).exists():  # as the gate's forks took it up
        restore_weights(folder, trainer := course.trainer_for(state.step + 1), whole=False)
        trainer.learner.policy.version = state.policy_version
        return
    restore_weights(folder, trainer := course.enter(state.stage), whole=True)
    trainer.learner.policy.version = state.policy_version
    trainer.learner.optimiser.skipped_in_a_row = state.skipped_in_a_row
    trainer.algorithm.restore(state.pieces)
    trainer.state, trainer.supply.dealt = state.pieces, state.dealt


def restore_weights(folder: Path, trainer: Trainer, *, whole: bool) -> None:
    """With the optimisers' state. Unless `whole`, what another algorithm did not save starts anew."""
    learnt = trainer.learner.replica.stored()
    try:
        for name, tensors in _files(trainer, learnt).items():
            if whole or name == "weights.safetensors" or (folder / name).exists():
                with safe_open(folder / name, "pt") as stored, torch.no_grad():
                    for key, tensor in tensors.items():
                        tensor.copy_(stored.get_tensor(key))
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{folder} is damaged ({cause}). {_MEND}") from error
    trainer.learner.replica.restore(learnt)
    trainer.learner.policy.version += 1  # so that samplers elsewhere fetch them


def _files(trainer: Trainer, learnt: Stored) -> dict[str, Mapping[str, torch.Tensor]]:
    files = {"weights.safetensors": learnt.weights, "optimizer.safetensors": learnt.moments}
    for name, estimator in trainer.estimators.items():
        files[f"{name}-weights.safetensors"] = estimator.optimiser.weights
        files[f"{name}-optimizer.safetensors"] = estimator.optimiser.named_moments
    if learnt.start and trainer.stage.steps[0] > 1:  # else it is the model's own
        files["reference.safetensors"] = learnt.start
    return files
