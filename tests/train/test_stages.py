"""A run as a chain of stages."""

import pytest

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.config.stages import stages_of
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.chat import METHODS
from tests.support.runs import metrics_of

SMALL = {"env.name": f"{METHODS}:Guided", "harness.max_turns": 3, "eval.tasks": 0, "critic.warmup_steps": 1}
STAGED = [{"steps": 1, "algorithm": {"name": "sft"}, "learner": {"lr": 0.01}}]


def test_a_later_stage_does_not_go_over_the_tasks_of_the_one_before(recipe, tmp_path):
    staged = {
        "env.name": "directory",
        "stages": STAGED,
        "steps": 3,
        "eval.tasks": 0,
        "harness.examples": False,
    }
    train(recipe, overrides=staged, out=tmp_path / "run")
    first, *later = (
        {e.task.id for e in RunFolder(tmp_path / "run").episodes(f"step-00000{n}")} for n in (1, 2, 3)
    )
    assert len(first) == 8 and not first & set().union(*later)


def test_stages_follow_each_other_each_with_its_own_rate_and_reference(recipe, tmp_path):
    train(recipe, overrides=SMALL | {"stages": STAGED, "algorithm.kl": 0.1}, out=tmp_path / "run")
    lines = metrics_of(tmp_path / "run")
    assert [(line["stage"], line["episodes/demonstrated"]) for line in lines] == [
        (0, 8),
        (1, 0),
        (1, 0),
        (1, 0),
    ]
    assert [line["lr"] for line in lines] == pytest.approx([0.01, 1e-3, 2e-3 / 3, 1e-3 / 3])
    assert lines[1]["kl"] == pytest.approx(0, abs=1e-9) and lines[2]["kl"] > 1e-7


def test_steps_are_the_sum_of_the_stages_and_shares_follow_the_steps(tmp_path):
    def spans(text, **overrides):
        path = tmp_path / "r.toml"
        path.write_text(f"model = 'tiny'\nenv = 'directory'\n{text}")
        stages = stages_of(load_recipe(path, overrides))
        return [(stage.recipe.algorithm.name, len(stage.steps)) for stage in stages if stage.steps]

    chain = "stages = [{steps = 3, algorithm.name = 'sft'}, {steps = 5, algorithm.name = 'ppo'}]"
    assert spans(chain) == [("sft", 3), ("ppo", 5)]
    assert spans(chain, steps=10, **{"stages.0.steps": 0.2}) == [("sft", 2), ("ppo", 5), ("grpo", 3)]
    assert spans("algorithm = 'eto'", steps=8) == [("sft", 2), *[("eto", 2)] * 3]


def test_a_resume_cannot_move_the_stages(recipe, tmp_path):
    eto = SMALL | {"algorithm.name": "eto"}
    train(recipe, overrides=eto, out=tmp_path / "run")
    with pytest.raises(InputError, match="shares of its 4 steps"):
        train(recipe, overrides=eto | {"steps": 8}, out=tmp_path / "run", resume=True)
