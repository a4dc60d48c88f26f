"""Several learners over gloo, against one."""

import contextlib
import functools
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from sapwood import RunError
from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.learn.learner import Learner
from sapwood.learn.objective import Objective
from sapwood.learn.packing import pack
from sapwood.learn.ranks.group import Rendezvous
from sapwood.learn.ranks.launch import leading, local_followers
from sapwood.methods.dpo import dpo
from sapwood.model.policy import load_policy
from sapwood.train import train
from tests.support.chat import tokenizer_for
from tests.support.models import gradient_of, plain_model, random_rows, relative_error
from tests.support.runs import at_step, history_of, metrics_of
from tests.support.training import with_keys

pytestmark = pytest.mark.integration

PAIRS = Objective(with_keys(dpo, beta=0.5), takes_reference=True, tokenwise=False)
MODELS = {
    "tied": ("wide_qwen2", {}),
    "lora": ("llama", {"lora_rank": 4, "dtype": "bfloat16"}),
    "bfloat16": ("wide_qwen2", {"dtype": "bfloat16"}),
    "cuda": ("wide_qwen2", {"device": "cuda", "dtype": "float32"}),
}


@contextlib.contextmanager
def two_ranks(name, folder):
    """Yields a function that makes a learner on one rank and another on two."""
    architecture, changes = MODELS[name]
    plain_model(architecture).save_pretrained(folder)
    tokenizer_for("qwen2_5").save_pretrained(folder)
    model = ModelSettings(**{"name": str(folder), "device": "cpu"} | changes)
    with local_followers(Rendezvous("", 2, model, 0, 120)) as rendezvous, leading(rendezvous) as leader:
        yield lambda **given: (
            Learner(load_policy(model), LearnerSettings(**given)),
            Learner(load_policy(model), LearnerSettings(**given), 1.0, leader),
        )


def weights_of(learner):
    return torch.cat([weight.detach().flatten() for weight in learner.policy.trained.values()])


def gradient_error(learners, rows, *objective):
    single, sharded = learners
    losses = [learner.backward(rows, *objective).losses for learner in learners]
    assert losses[0] == pytest.approx(losses[1], rel=2e-2)
    gradient = torch.cat([part.flatten() for part in sharded.replica.gathered("gradients").values()])
    return relative_error(gradient, gradient_of(single.policy.network.model))


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def learners(tmp_path_factory):
        with two_ranks("tied", tmp_path_factory.mktemp("tied")) as make:
            yield make

    @pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 20, "gradient_checkpointing": True}])
    @pytest.mark.parametrize("seed", range(3))
    def test_they_give_the_gradient_of_one(self, learners, seed, settings):
        assert gradient_error(learners(**settings), random_rows(seed)) < 1e-5

    def test_also_when_one_has_no_token_to_train(self, learners):
        first, *rest = random_rows(0)
        rows = [first, *(replace(entry, advantages=[0.0] * len(entry.advantages)) for entry in rest)]
        assert gradient_error(learners(), rows) < 1e-5

    def test_also_for_a_loss_that_couples_rows_and_needs_a_reference_model(self, learners):
        both = learners(micro_batch_tokens=20)
        for learner in both:
            learner.replica.freeze_reference()
            learner.learn([random_rows(1)], 1e-4)
        assert gradient_error(both, random_rows(0), PAIRS) < 1e-3

    def test_they_clip_and_step_as_one(self, learners):
        both = learners(max_grad_norm=0.1)
        start = weights_of(both[0])
        norms = [learner.learn([random_rows(1), random_rows(2)], 1e-4).grad_norms for learner in both]
        moved = [weights_of(learner) - start for learner in both]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4) and relative_error(*moved) < 1e-2


@pytest.mark.parametrize("name", ["lora", "bfloat16"])
def test_two_ranks_compute_in_bfloat16(name, tmp_path):
    with two_ranks(name, tmp_path) as learners:
        assert gradient_error(learners(), random_rows(0)) < 0.1


@pytest.mark.gpu
def test_two_gpus_give_the_gradient_of_one(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    with two_ranks("cuda", tmp_path) as learners:
        assert gradient_error(learners(), random_rows(0)) < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_ranks_get_about_as_many_unique_tokens(seed):
    rows = random_rows(seed, count=80)
    sizes = [share.tokens for share in pack(rows, 10**9, as_tree=True, multiple=4)]
    assert len(sizes) == 4 and max(sizes) - sum(sizes) / 4 < max(len(entry.row.ids) for entry in rows)


def test_a_run_outlives_a_dead_learner_and_resumes_on_any_number_of_ranks(recipe, tmp_path):
    def kill_a_follower():
        next(p for p in psutil.Process().children() if "sapwood.learn.ranks.follower" in p.cmdline()).kill()

    settings = {"steps": 6, "learner.schedule": "constant", "algorithm.kl": 0.1, "eval.tasks": 0}
    settings["stages"] = [{"steps": 1}]  # so that the reference weights are in the checkpoint too
    train(recipe, out=tmp_path / "one", overrides=settings)
    run = functools.partial(train, recipe, out=tmp_path / "many", resume=True)
    run(overrides=settings | {"steps": 2})
    with pytest.raises(RunError, match="A learner failed"):
        run(overrides=settings | {"cluster.learners": 3}, on_step=at_step(5, kill_a_follower))
    run(overrides=settings)
    assert history_of(tmp_path / "many") == history_of(tmp_path / "one")
    assert metrics_of(tmp_path / "many")[-1]["kl"] == pytest.approx(
        metrics_of(tmp_path / "one")[-1]["kl"], rel=1e-2
    )
    ours, expected = (load_file(tmp_path / name / "model/model.safetensors") for name in ("many", "one"))
    assert max(relative_error(ours[name], expected[name]) for name in expected) < 1e-3
