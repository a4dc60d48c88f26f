"""`sapwood init` writes projects that work with no edit."""

import json
import re
import shlex
from pathlib import Path

import pytest

from sapwood.train import check
from tests.support.runs import files_of, sapwood_here


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["tools", "reward", "env"])
@pytest.mark.integration
def test_the_printed_commands_work(kind, toy_model):
    printed = sapwood_here("init", "my task", "--kind", kind).stdout
    report = check("my task/recipe.toml", overrides={"check.rollouts": 0})
    assert report.findings == () and report.reference_success == 1

    _, training, chatting = (shlex.split(line) for line in re.findall(r"^  sapwood (.*)", printed, re.M))
    quick = [f"model.name={toy_model}", "steps=1", "eval.tasks=1", "algorithm.tasks_per_step=1"]
    assert sapwood_here(*training, *(part for key in quick for part in ("--set", key))).exit_code == 0
    assert chatting[-1] in sapwood_here(*chatting).stdout


def test_nothing_is_overwritten():
    Path("recipe.toml").write_text("mine")
    result = sapwood_here("init")
    assert result.exit_code == 2 and "exists already" in result.stderr
    assert files_of(Path()) == {"recipe.toml": b"mine"}
    assert "Did you mean tools" in sapwood_here("init", "new", "--kind", "tool").stderr


def test_a_script_of_verls_gives_a_recipe_and_what_is_left():
    Path("run.sh").write_text(
        "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=a/b "
        "actor_rollout_ref.rollout.n=5 actor_rollout_ref.actor.entropy_coeff=0.01 "
        "data.train_files=train.parquet"
    )
    result = json.loads(sapwood_here("init", "--from", "run.sh", "--json").stdout)
    assert "group_size = 5" in Path(result["recipe"]).read_text()
    assert "actor_rollout_ref.actor.entropy_coeff" in [entry["key"] for entry in result["not_carried"]]
    assert "entropy_coeff=0.01" in sapwood_here("init", "again", "--from", "run.sh").stdout
