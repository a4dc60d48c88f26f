"""A `peft` adapter as `model.name`. The oracle is `peft`'s own model, with the adapter not merged."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from sapwood import InputError
from sapwood.config.models import ModelSettings
from sapwood.model.policy import load_policy
from sapwood.train import estimate_memory, evaluate, train
from tests.support.adapters import logits_of, make_adapter
from tests.support.chat import tokenizer_for
from tests.support.models import plain_model
from tests.support.runs import metrics_of


def loaded(folder, **settings):
    return load_policy(ModelSettings(name=str(folder), device="cpu", layout="flat", **settings))


def set_base(folder, base):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))


@pytest.fixture(scope="module")
def tied_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    tokenizer = tokenizer_for("qwen2_5")
    plain_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(toy_model, tmp_path):
    """It has no tokenizer of its own."""
    make_adapter(toy_model, tmp_path / "adapter", r=2)
    return tmp_path / "adapter"


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about adapting tied embeddings
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"use_dora": True},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "added_tokens": 3},
        {"added_tokens": 3},
        {"kind": peft.IA3Config},
    ],
    ids=str,
)
def test_the_policy_and_its_saved_model_are_the_base_with_the_adapter(
    tied_base, tmp_path, options, lora_rank
):
    expected = make_adapter(tied_base, tmp_path / "adapter", **options)
    policy = loaded(tmp_path / "adapter", lora_rank=lora_rank)
    assert torch.allclose(logits_of(policy.network.model), expected, atol=1e-4)
    weights = dict(policy.network.model.named_parameters())
    assert policy.trained.keys() == {name for name in weights if "lora_" in name or not lora_rank} != set()
    policy.export(tmp_path / "saved")
    assert not (tmp_path / "saved" / "adapter_config.json").exists()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.allclose(logits_of(saved), expected, atol=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_equals_one_from_the_merged_model_across_a_resume(
    recipe, adapter, toy_model, tmp_path, lora_rank
):
    base = transformers.AutoModelForCausalLM.from_pretrained(toy_model)
    peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer_for("qwen2_5").save_pretrained(tmp_path / "merged")
    settings = {
        "model.lora_rank": lora_rank,
        "algorithm.kl": 0.1,
        "eval.tasks": 2,
        "learner.schedule": "constant",
    }

    def run(model, out, steps, resume=False):
        overrides = settings | {"model.name": str(model), "steps": steps}
        summary = train(recipe, overrides=overrides, out=tmp_path / out, resume=resume)
        return logits_of(transformers.AutoModelForCausalLM.from_pretrained(summary.model))

    expected = run(tmp_path / "merged", "plain", 2)
    after_one = run(adapter, "ours", 1)
    assert torch.allclose(run(adapter, "ours", 2, resume=True), expected, atol=1e-4)
    assert not torch.allclose(after_one, expected, atol=1e-3)
    first, second = (line["kl"] for line in metrics_of(tmp_path / "ours"))
    assert first == pytest.approx(0, abs=1e-7) and second > 1e-6  # so the reference has the adapter


def test_eval_and_the_memory_estimate_take_an_adapter(recipe, adapter, toy_model, tmp_path):
    overrides = {"model.name": str(adapter)}
    assert evaluate(recipe, overrides=overrides | {"eval.tasks": 2}, out=tmp_path / "eval").episodes == 2
    assert estimate_memory(recipe, overrides=overrides) == estimate_memory(recipe) is not None


def test_the_digest_follows_the_adapter_and_not_the_type_or_the_place(adapter, toy_model, tmp_path):
    own = loaded(adapter).digest
    make_adapter(toy_model, tmp_path / "other", r=2)
    assert len({own, loaded(toy_model).digest, loaded(tmp_path / "other").digest}) == 3
    shutil.copytree(toy_model, tmp_path / "moved")
    set_base(adapter, "moved")  # which is beside the adapter, and not in the current folder
    assert loaded(adapter, dtype="bfloat16", lora_rank=2).digest == own


def test_an_adapters_own_tokenizer_and_stop_tokens_win(adapter):
    assert loaded(adapter).tokenizer.chat_template == tokenizer_for("qwen2_5").chat_template
    tokenizer_for("qwen3").save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=[7, 8]).save_pretrained(adapter)
    policy = loaded(adapter)
    assert (policy.tokenizer.chat_template, policy.stop_ids) == (tokenizer_for("qwen3").chat_template, [7, 8])


@pytest.mark.parametrize("copied", ["config.json", "*"])
def test_an_adapter_may_lie_beside_files_of_its_base(toy_model, tmp_path, copied):
    expected = make_adapter(toy_model, tmp_path, r=2)
    for file in toy_model.glob(copied):
        shutil.copy(file, tmp_path)
    if copied == "*":
        set_base(tmp_path, str(tmp_path / "gone"))
    policy = loaded(tmp_path)
    assert torch.allclose(logits_of(policy.network.model), expected, atol=1e-4) and policy.trained


def test_an_adapter_on_an_adapter_has_both(adapter, tmp_path):
    loaded(adapter).export(tmp_path / "merged")
    expected = make_adapter(tmp_path / "merged", tmp_path / "upper", target_modules=["up_proj"])
    set_base(tmp_path / "upper", str(adapter))
    assert torch.allclose(logits_of(loaded(tmp_path / "upper").network.model), expected, atol=1e-4)


def another_base(folder, **changes):
    plain_model("llama", vocab_size=len(tokenizer_for("qwen2_5")), **changes).save_pretrained(folder / "base")
    tokenizer_for("qwen2_5").save_pretrained(folder / "base")
    set_base(folder, str(folder / "base"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda at: set_base(at, str(at / "gone")),
            "its base .*gone cannot be loaded.*base_model_name_or_path",
        ),
        (lambda at: set_base(at, None), "names no base model"),
        (lambda at: set_base(at, str(at)), "or on itself"),
        (lambda at: (at / "adapter_config.json").write_text("{"), "cannot read"),
        (lambda at: (at / "adapter_config.json").write_text("[]"), "not the configuration"),
        (lambda at: (at / "adapter_model.safetensors").write_text("cut"), "cannot merge"),
        (lambda at: (at / "adapter_model.safetensors").unlink(), "has no adapter_model"),
        (lambda at: another_base(at, num_hidden_layers=1), "does not fit"),
        (lambda at: another_base(at, num_hidden_layers=3), "does not fit"),
        (lambda at: another_base(at, hidden_size=16), "cannot merge"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused_with_the_cause(adapter, spoil, message):
    spoil(adapter)
    with pytest.raises(InputError, match=message):
        loaded(adapter)


def test_a_learnt_prompt_is_refused(toy_model, tmp_path):
    make_adapter(toy_model, tmp_path, peft.PromptTuningConfig, num_virtual_tokens=2)
    with pytest.raises(InputError, match="learnt prompt"):
        loaded(tmp_path)
