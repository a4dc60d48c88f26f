"""`sapwood doctor --confirm`."""

import pytest
import torch

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.evolve import confirm
from sapwood.runs.folder import RunFolder
from sapwood.runtime.lifecycle import open_run
from sapwood.train import train
from sapwood.train.fork import fork
from tests.support.chat import ENVS
from tests.support.logs import SAMPLES
from tests.support.runs import at_step, files_of


def test_a_fork_with_nothing_changed_is_the_run_itself(recipe, tmp_path):
    from safetensors.torch import load_file

    train(recipe, out=tmp_path / "run")
    checkpoints = RunFolder(tmp_path / "run").checkpoints()
    with open_run(load_recipe(recipe)) as run:
        policy = fork(run, range(3, 5), checkpoints[2], None).policy
    torch.testing.assert_close(dict(policy.trained), load_file(checkpoints[4] / "weights.safetensors"))


def test_it_goes_back_to_before_the_onset_and_leaves_the_run_alone(recipe, tmp_path):
    flag = tmp_path / "flag"
    out = tmp_path / "run"
    settings = {"env.name": f"{ENVS}:GoesWrong", "env.flag": str(flag), "steps": 10, "eval.tasks": 4}
    train(recipe, out=out, overrides=settings, on_step=at_step(4, flag.touch))
    before = files_of(out)
    result = confirm(out, fixes={"critic": {"algorithm.name": "ppo"}}, steps=1, seeds=2)
    assert (result.from_step, list(result.gate.decisions)) == (4, ["critic"]) and files_of(out) == before
    assert "invalid_actions" in result.untested


def test_it_needs_a_run_of_ours(tmp_path):
    log = tmp_path / "verl.log"
    log.write_text(SAMPLES["verl.log"])
    with pytest.raises(InputError, match="folder of a Sapwood run"):
        confirm(log)
