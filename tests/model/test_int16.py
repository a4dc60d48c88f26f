"""Whole models in int16, against float32, and the choice of it for a run."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.evolve.experiments.start_point import StartPoint, open_agent_at
from sapwood.learn.learner import Learner
from sapwood.model.cpu import llama
from sapwood.model.policy import Policy
from sapwood.model.sampler import LocalSampler
from sapwood.runs.folder import RunFolder
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.number_type import prefers_int16
from sapwood.runtime.tiny_cache import starting_policy
from sapwood.train import train
from tests.support.chat import tokenizer_for
from tests.support.models import ARCHITECTURES, gradient_of, plain_model, random_rows, relative_error
from tests.support.runs import at_step
from tests.support.sampling import converse

pytestmark = pytest.mark.usefixtures("with_kernels")

WIDE = {"hidden_size": 136, "intermediate_size": 300, "num_key_value_heads": 4, "initializer_range": 0.08}


def wide_policy(architecture, **settings):
    model = plain_model(architecture, **WIDE)
    return Policy(model, None, ModelSettings(name=architecture, device="cpu", **settings))


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"gpt2", "gpt_oss"}))
@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_tokens": 20}, {"gradient_checkpointing": True}], ids=str
)
def test_the_gradient_is_that_of_float32_but_for_rounding(architecture, options):
    gradients = []
    for dtype in ("int16", "float32"):
        policy = wide_policy(architecture, dtype=dtype)
        Learner(policy, LearnerSettings(**options)).backward(random_rows(0))
        gradients.append(gradient_of(policy.network.model))
    assert 1e-5 < relative_error(*gradients) < 3e-3


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral"])
def test_sampler_and_learner_compute_from_the_same_rounded_weights(architecture):
    policy = wide_policy(architecture, dtype="int16")
    assert all(map(llama.is_own, policy.layers))
    learner = Learner(policy, LearnerSettings())
    sampler = LocalSampler(policy)
    for _ in range(2):
        rows = converse(sampler)
        logprobs, _ = policy.network.logprobs(rows, 1.0)
        assert logprobs.tolist() == pytest.approx([x for row in rows for x in row.sampler_logprobs], abs=3e-6)
        learner.learn([random_rows(0)], 1e-2)


def test_updates_that_are_too_small_for_int16_add_up():
    changes = []
    for dtype in ("int16", "float32"):
        policy = wide_policy("llama", dtype=dtype)
        weight = policy.layers[0].mlp.up_proj.weight
        start = weight.detach().clone()
        Learner(policy, LearnerSettings()).learn([random_rows(0)] * 10, 1e-6)  # a step of int16 is 3e-5 here
        changes.append(weight.detach() - start)
    assert relative_error(*changes) < 0.05


def rescaled_policy(dtype, factor):
    """The same function at any factor, with larger or smaller values in its attention."""
    model = plain_model("llama", **WIDE)
    attention = model.model.layers[1].self_attn
    with torch.no_grad():
        attention.v_proj.weight.mul_(factor)
        attention.o_proj.weight.div_(factor)
    return Policy(model, None, ModelSettings(name="odd", device="cpu", dtype=dtype), prefers_int16=True)


def test_outputs_that_could_overflow_float16_are_not_rounded_to_it():
    attention = rescaled_policy("int16", 5e3).layers[1].self_attn  # no test input reaches the limit
    assert [attention.v_proj.gives_float16, attention.k_proj.gives_float16] == [False, True]


def test_a_model_that_rounding_would_change_stays_in_float32():
    gave_way, plain = rescaled_policy("auto", 1e-7), rescaled_policy("float32", 1e-7)
    assert str(gave_way.hardware) == "cpu, float32"
    assert converse(LocalSampler(gave_way)) == converse(LocalSampler(plain))
    with pytest.raises(InputError, match="odd cannot compute in int16: rounding changes its logits"):
        rescaled_policy("int16", 1e-7)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("granite", "int16"), ("gemma3", "float32"), ("lfm2", "float32")]
)
def test_only_a_model_whose_runs_would_repeat_takes_int16_by_itself(architecture, dtype):
    settings = ModelSettings(name=architecture, device="cpu")
    assert (
        Policy(plain_model(architecture, **WIDE), None, settings, prefers_int16=True).hardware.dtype_name
        == dtype
    )


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """The overrides that give `recipe` a model that is wide enough."""
    monkeypatch.setattr("sapwood.runtime.number_type.IS_X86", True)
    tokenizer = tokenizer_for("qwen2_5")
    model = plain_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048, **WIDE)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "wide")
    return {
        "model.name": str(tmp_path / "wide"),
        "model.device": "cpu",
        "eval.tasks": 0,
        "algorithm.name": "reinforce",
    }


def types_of(out):
    return [attempt.hardware.removeprefix("cpu, ") for attempt in RunFolder(out).manifest().attempts]


def stop_and_resume(recipe, out, first, second):
    def stop():
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(recipe, out=out, overrides=first, on_step=at_step(3, stop))
    train(recipe, out=out, overrides=second, resume=True)
    return types_of(out)


def test_a_run_takes_int16_by_itself_and_resumes_to_the_same_bits(recipe, wide, tmp_path):
    assert stop_and_resume(recipe, tmp_path / "resumed", wide, wide) == ["int16", "int16"]
    train(recipe, out=tmp_path / "unbroken", overrides=wide)
    resumed, unbroken, start = (
        load_file(tmp_path / name / "model.safetensors")
        for name in ("resumed/model", "unbroken/model", "wide")
    )
    assert all(torch.equal(resumed[name], unbroken[name]) for name in start)
    assert not any(torch.equal(resumed[name], start[name]) for name in start)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("float32", "auto", ["float32", "float32"]),
        ("bfloat16", "auto", ["bfloat16", "bfloat16"]),
        ("float32", "int16", ["float32", "int16"]),
        ("auto", "float32", ["int16", "float32"]),
    ],
)
def test_a_resumed_run_keeps_its_type_unless_another_is_named(
    recipe, wide, tmp_path, first, second, expected
):
    overrides = [wide | {"model.dtype": dtype} for dtype in (first, second)]
    assert stop_and_resume(recipe, tmp_path / "run", *overrides) == expected


def test_a_narrow_model_stays_in_float32(recipe, tmp_path):
    train(recipe, out=tmp_path / "run", overrides={"steps": 1, "model.device": "cpu"})
    assert types_of(tmp_path / "run") == ["float32"]


@pytest.mark.parametrize("layout", ["flat", "blocks"])
def test_a_resume_that_rules_int16_out_goes_on_and_says_so(recipe, wide, tmp_path, caplog, layout):
    types = stop_and_resume(recipe, tmp_path / "run", wide, wide | {"model.layout": layout})
    assert types == ["int16", "float32"]
    assert "It goes on in float32" in caplog.text


@pytest.mark.parametrize(("dtype", "others"), [("float32",) * 2, ("bfloat16",) * 2, ("int16", "float32")])
def test_trial_runs_and_other_models_keep_the_runs_type(recipe, wide, tmp_path, dtype, others):
    train(recipe, out=tmp_path / "run", overrides=wide | {"model.dtype": dtype, "steps": 2})
    start = StartPoint.before(3, RunFolder(tmp_path / "run"))
    with open_run(load_recipe(recipe, wide)) as run, open_agent_at(start, run) as agent:
        assert agent.policy.hardware.dtype_name == dtype
        assert starting_policy(agent.run, run.recipe.model).hardware.dtype_name == others


def test_a_teacher_does_not_take_int16_from_its_student(recipe, wide, toy_model, tmp_path):
    distilling = {"algorithm.name": "opd", "algorithm.teacher": str(toy_model), "model.dtype": "int16"}
    train(recipe, out=tmp_path / "run", overrides=wide | distilling | {"steps": 1})
    assert types_of(tmp_path / "run") == ["int16"]


@pytest.mark.parametrize("change", [{"cluster.learners": 2}, {"cluster.samplers": 1}], ids=str)
def test_int16_is_for_one_process(recipe, wide, change):
    with open_run(load_recipe(recipe)) as run:
        assert prefers_int16(run)
        assert not prefers_int16(replace(run, recipe=load_recipe(recipe, change)))
    with pytest.raises(InputError, match="same process"):
        load_recipe(recipe, change | {"model.dtype": "int16"})
