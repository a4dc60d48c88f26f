"""Saving and restoring a learner. The schedule, the data order and every draw follow from the step."""

from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sapwood.core.errors import InputError
from sapwood.learn.learner import Learner
from sapwood.runs.records import to_json

FORMAT = 1


@dataclass(frozen=True)
class _State:
    format: int
    step: int
    policy_version: int
    skipped_in_a_row: int


def save_checkpoint(folder: Path, learner: Learner, step: int) -> None:
    weights = learner.policy.trained
    moments = {
        f"{name}/{key}": value
        for name, weight in weights.items()
        for key, value in learner.optimizer.state.get(weight, {}).items()
    }
    save_file(
        {name: weight.detach().contiguous() for name, weight in weights.items()},
        folder / "weights.safetensors",
    )
    save_file(
        {name: moment.contiguous() for name, moment in moments.items()}, folder / "optimizer.safetensors"
    )
    state = _State(FORMAT, step, learner.policy.version, learner.skipped_in_a_row)
    (folder / "state.json").write_text(to_json(state), encoding="utf-8")


@torch.no_grad()
def restore_checkpoint(folder: Path, learner: Learner) -> None:
    weights = learner.policy.trained
    try:
        state = TypeAdapter(_State).validate_json((folder / "state.json").read_bytes())
        if state.format > FORMAT:
            raise InputError(
                f"{folder} has format {state.format}, and this Sapwood reads {FORMAT}. Upgrade Sapwood."
            )
        with safe_open(folder / "weights.safetensors", "pt") as stored:
            for name, weight in weights.items():
                weight.copy_(stored.get_tensor(name))
        with safe_open(folder / "optimizer.safetensors", "pt") as stored:
            for entry in stored.keys():  # noqa: SIM118 (it is no dict)
                name, _, key = entry.rpartition("/")
                moment = stored.get_tensor(entry).to(weights[name].device, copy=True)
                learner.optimizer.state[weights[name]][key] = moment
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{folder} is damaged ({cause}). Move it away to resume from the one before."
        ) from error
    learner.policy.version, learner.skipped_in_a_row = state.policy_version, state.skipped_in_a_row
