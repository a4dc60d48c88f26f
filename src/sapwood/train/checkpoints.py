"""Saving and restoring a trainer. The schedule, the data order and every draw follow from the step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sapwood.core.errors import InputError
from sapwood.core.versioned import read_versioned
from sapwood.learn.replica import ReplicaState
from sapwood.runs.checksums import FORMAT, STATE
from sapwood.runs.folder import INHERITED
from sapwood.runs.records import to_json
from sapwood.train.itinerary import Itinerary
from sapwood.train.learners import SHARED
from sapwood.train.trainer import Trainer

_MEND = "Move that checkpoint away to resume from the one before."


@dataclass(frozen=True)
class _Counts:
    policy_version: int = 0
    skipped_in_a_row: int = 0


@dataclass(frozen=True, kw_only=True)
class _State(_Counts):
    """The counts are those of the shared weights."""

    format: int
    step: int
    stage: int = 0
    pieces: dict[str, Any] = field(default_factory=dict)  # of those that keep state, by their key
    dealt: int = 0  # tasks, if play goes on through updates
    roles: dict[str, _Counts] = field(default_factory=dict)  # that train weights of their own


def save_checkpoint(folder: Path, trainer: Trainer, step: int) -> None:
    counts = {}
    for owner, learner in trainer.learners.by_owner.items():
        for name, tensors in _files(trainer, owner, learner.replica.state()).items():
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, folder / name)
        counts[owner] = _Counts(learner.policy.version, learner.optimiser.skipped_in_a_row)
    state = _State(
        **vars(counts.pop(SHARED, _Counts())),
        format=FORMAT,
        step=step,
        stage=trainer.stage.index,
        pieces=trainer.state,
        dealt=trainer.supply.dealt,
        roles=counts,
    )
    (folder / STATE).write_text(to_json(state), encoding="utf-8")


def restore_checkpoint(folder: Path, itinerary: Itinerary) -> None:
    state = read_versioned(_State, folder / STATE, FORMAT, _MEND)
    whole = not (folder / INHERITED).exists()  # else as the gate's forks took it up
    trainer = itinerary.enter(state.stage) if whole else itinerary.trainer_for(state.step + 1)
    restore_weights(folder, trainer, whole=whole)
    for owner, learner in trainer.learners.by_owner.items():
        counts = state.roles.get(owner, state)
        learner.policy.version = counts.policy_version
        learner.optimiser.skipped_in_a_row = counts.skipped_in_a_row * whole
    if whole:
        trainer.algorithm.restore(state.pieces)
        trainer.state, trainer.supply.dealt = state.pieces, state.dealt


def restore_weights(folder: Path, trainer: Trainer, *, whole: bool) -> None:
    """With the optimisers' state. Unless `whole`, what another algorithm did not save starts anew."""
    for owner, learner in trainer.learners.by_owner.items():
        learnt = learner.replica.state()
        for name, tensors in _files(trainer, owner, learnt).items():
            if whole or tensors is learnt.weights or (folder / name).exists():
                _fill(tensors, folder / name)
        learner.replica.restore(learnt)
        learner.policy.version += 1  # so that samplers elsewhere fetch them


def _fill(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    try:
        with safe_open(file, "pt") as stored, torch.no_grad():
            for key, tensor in tensors.items():
                tensor.copy_(stored.get_tensor(key))
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{file.parent} is damaged ({cause}). {_MEND}") from error


def _files(trainer: Trainer, owner: str, learnt: ReplicaState) -> dict[str, Mapping[str, torch.Tensor]]:
    files = {"weights": learnt.weights, "optimizer": learnt.moments}
    if owner == SHARED:
        for name, estimator in trainer.estimators.items():
            files[f"{name}-weights"] = estimator.optimiser.weights
            files[f"{name}-optimizer"] = estimator.optimiser.named_moments
    if learnt.reference and trainer.stage.steps[0] > 1:  # else it is the model's own
        files["reference"] = learnt.reference
    prefix = "" if owner == SHARED else f"role.{owner}."
    return {f"{prefix}{name}.safetensors": tensors for name, tensors in files.items()}
