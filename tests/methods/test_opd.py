"""On-policy distillation. The oracle is the teacher's own forward pass in plain `transformers`."""

import inspect
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.doctor import diagnose
from sapwood.evolve import Proposal
from sapwood.evolve.candidates.admission import Admission
from sapwood.methods import opd
from sapwood.runtime.lifecycle import open_run
from sapwood.train import dry_run, estimate_memory, train
from sapwood.train.models import open_for_training
from sapwood.train.preflight import checked_methods
from sapwood.train.state import TrainState
from tests.support.chat import METHODS, tokenizer_for
from tests.support.models import plain_model
from tests.support.runs import at_step, metrics_of
from tests.support.training import learn_from

QUICK = {"eval.tasks": 0, "steps": 3}


def saved_model(folder, tokenizer, **config):
    """Of other weights than `toy_model`."""
    model = plain_model("llama", vocab_size=len(tokenizer), **{"max_position_embeddings": 2048} | config)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("teacher"), tokenizer_for("qwen2_5"))


def distilling(teacher):
    return QUICK | {"algorithm.name": "opd", "algorithm.teacher": str(teacher)}


def first_update(recipe, overrides):
    with open_run(load_recipe(recipe, overrides)) as run:
        methods = checked_methods(run)
        with open_for_training(run, methods) as agent:
            state = TrainState(agent, methods, run.datasets("train"))
            return learn_from(state, state.collect_rollouts(1))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_tokens_advantage_is_the_teachers_log_prob_minus_the_students(recipe, teacher, temperature):
    update = first_update(recipe, distilling(teacher) | {"rollout.temperature": temperature})
    model = AutoModelForCausalLM.from_pretrained(teacher)
    assert len(update.credited) == 8
    for entry in update.credited:
        expected = []
        for row in entry.episode.rows():
            logprobs = (model(torch.tensor([row.ids])).logits[0] / temperature).log_softmax(-1)
            for position, of_student in zip(row.sampled, row.sampler_logprobs, strict=True):
                expected.append(logprobs[position - 1, row.ids[position]].item() - of_student)
        assert entry.token_advantages == pytest.approx(expected, abs=1e-4)
        assert max(map(abs, expected)) > 0.01


def test_a_student_that_is_its_own_teacher_gets_no_advantage(recipe, toy_model):
    update = first_update(recipe, distilling(toy_model))
    assert max(abs(advantage) for entry in update.credited for advantage in entry.token_advantages) < 1e-4


def test_a_copy_outside_the_package_trains_and_resumes_to_the_same_weights(recipe, teacher, tmp_path):
    def stop():
        raise KeyboardInterrupt

    train(recipe, overrides=distilling(teacher), out=tmp_path / "inside")
    copy = shutil.copy(inspect.getfile(opd), tmp_path / "mine.py")
    overrides = distilling(teacher) | {"algorithm.name": f"{copy}:OPD"}
    with pytest.raises(KeyboardInterrupt):
        train(recipe, overrides=overrides, out=tmp_path / "outside", on_step=at_step(1, stop))
    assert load_recipe(tmp_path / "outside/recipe.yaml").algorithm.credit == f"{copy}:opd_advantages"
    train(tmp_path / "outside/recipe.yaml", out=tmp_path / "outside", resume=True)

    inside, outside = (
        load_file(tmp_path / name / "model/model.safetensors") for name in ("inside", "outside")
    )
    # The sampler's log-probs, and so the advantages, vary in their last bits with how requests are batched.
    torch.testing.assert_close(outside, inside, rtol=0, atol=1e-4)
    assert all(line["distillation/reverse_kl"] > 0 for line in metrics_of(tmp_path / "outside"))


def test_it_imports_only_public_names():
    imports = [line for line in inspect.getsource(opd).splitlines() if line.startswith("from sapwood")]
    assert [line.split()[1] for line in imports] == ["sapwood", "sapwood.algorithms"]


def test_a_missing_teacher_is_refused_before_a_model_loads(recipe):
    with pytest.raises(InputError, match=r"algorithm\.teacher is missing"):
        dry_run(recipe, overrides={"algorithm.name": "opd"})


def test_a_teacher_that_would_misread_the_student_is_refused_before_anything_is_written(recipe, tmp_path):
    short = saved_model(tmp_path / "short", tokenizer_for("qwen2_5"), max_position_embeddings=64)
    with pytest.raises(InputError, match=r"reads only 64 tokens"):
        train(recipe, overrides=distilling(short), out=tmp_path / "run")

    foreign = saved_model(tmp_path / "foreign", tokenizer_for("qwen2_5"))
    description = json.loads((foreign / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (foreign / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match="another tokenizer"):
        train(recipe, overrides=distilling(foreign), out=tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_the_teachers_weights_count_in_the_estimate_of_memory(recipe, tmp_path):
    shape = {"hidden_size": 1000, "intermediate_size": 1000, "num_hidden_layers": 100, "vocab_size": 150_000}
    shape |= {"model_type": "llama", "num_attention_heads": 10, "max_position_embeddings": 2048}
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text(json.dumps(shape))
    overrides = distilling(tmp_path / "large") | {"model.device": "cpu"}
    assert estimate_memory(recipe, overrides=overrides).weights == 4.0  # a billion weights in float32


def test_a_run_folder_as_the_teacher_is_named_by_its_key(recipe, tmp_path):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/run.json").write_text("{}")
    with pytest.raises(InputError, match=r"algorithm\.teacher: .* is a run folder\. Name its model"):
        train(recipe, overrides=distilling(tmp_path / "earlier"), out=tmp_path / "run")


def test_groups_that_all_fail_are_a_fault_only_where_rewards_give_the_advantages(recipe, teacher, tmp_path):
    hopeless = {"env.name": f"{METHODS}:Careless", "algorithm.tasks_per_step": 16, "harness.max_turns": 3}
    found = {}
    for name, overrides in {"grpo": QUICK, "opd": distilling(teacher)}.items():
        train(recipe, overrides=overrides | hopeless | {"steps": 2}, out=tmp_path / name)
        found[name] = "all_fail_groups" in {finding.id for finding in diagnose(tmp_path / name).findings}
    assert found == {"grpo": True, "opd": False}
    with pytest.raises(InputError, match="is no control"):
        dry_run(recipe, overrides=distilling(teacher) | {"algorithm.shuffle_rewards": True})


def test_a_proposal_cannot_bring_in_a_teacher(recipe, teacher):
    with open_run(load_recipe(recipe, distilling(teacher))) as run:
        admission = Admission(run, env_label="", step=0, user_layer_count=0)
        assert admission.changes(Proposal("Slower.", settings={"learner.lr": 1e-4})) == {"learner.lr": 1e-4}
        with pytest.raises(InputError, match=r"cannot change algorithm\.teacher"):
            admission.changes(Proposal("Another.", settings={"algorithm.teacher": "some/model"}))
