"""A run in which no weight can move is an error."""

import pytest

from sapwood import InputError, RunError
from sapwood.model import policy
from sapwood.train import train
from tests.support.runs import metrics_of

FLAT_LOSS = "def flat(tokens):\n    return 0 * tokens.learner_logprobs\n"


@pytest.mark.parametrize("key", ["learner.lr", "learner.max_grad_norm", "algorithm.epochs"])
def test_a_setting_of_0_is_refused_before_the_run(recipe, tmp_path, key):
    with pytest.raises(InputError, match=f"{key} cannot be 0"):
        train(recipe, out=tmp_path / "run", overrides={key: 0})


def test_a_model_without_trainable_weights_is_refused_before_it_plays(recipe, tmp_path, monkeypatch):
    load = policy.load_model

    def frozen(*arguments, **options):
        loaded = load(*arguments, **options)
        loaded.model.requires_grad_(False)
        return loaded

    monkeypatch.setattr(policy, "load_model", frozen)
    with pytest.raises(InputError, match=r"No weight of .* is trainable"):
        train(recipe, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_gradient_that_is_always_0_stops_the_run_early(recipe, tmp_path):
    (tmp_path / "loss.py").write_text(FLAT_LOSS)
    overrides = {"algorithm.loss": f"{tmp_path}/loss.py:flat", "steps": 50, "eval.tasks": 0}
    with pytest.raises(RunError, match="gradient is exactly 0"):
        train(recipe, out=tmp_path / "run", overrides=overrides)
    assert sum(line["update/count"] for line in metrics_of(tmp_path / "run")) == 5


def test_a_rate_is_too_low_only_if_it_changes_no_weight(recipe, tmp_path):
    quick = {"steps": 1, "eval.tasks": 0}
    assert train(recipe, out=tmp_path / "low", overrides=quick | {"learner.lr": 1e-9}).steps == 1
    with pytest.raises(RunError, match="At a learning rate of 1e-60"):
        train(recipe, out=tmp_path / "nil", overrides=quick | {"learner.lr": 1e-60})
