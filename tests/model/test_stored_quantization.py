"""Models that are published quantized. The oracle for each format is its arithmetic, written out here."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sapwood import InputError
from sapwood.config.models import ModelSettings
from sapwood.model.policy import load_policy
from sapwood.model.quantization import is_quantized
from sapwood.train import train
from tests.support.adapters import logits_of
from tests.support.chat import tokenizer_for
from tests.support.models import plain_model
from tests.support.runs import metrics_of

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 16


def store(folder, architecture, quantization, quantize=None, **changes):
    """Write a model whose weights `quantize` has replaced, and return the model that they stand for."""
    tokenizer = tokenizer_for("qwen2_5")
    model = plain_model(architecture, vocab_size=len(tokenizer), max_position_embeddings=2048, **changes)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if quantize:
        stored = {}
        for name, weight in model.state_dict().items():
            stored |= quantize(name, weight) or {name: weight}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def as_mxfp4(name, weight):
    """Each run of 32 inputs has a power of two, and each byte two numbers, the low half first."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    weight.copy_((E2M1[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2))
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}


def as_fp8(name, weight):
    """Each square block has a scale."""
    if not name.endswith("_proj.weight"):
        return None
    scales = 2.0 ** torch.randint(-3, 0, (len(weight) // BLOCK, weight.shape[1] // BLOCK))
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    rounded = (weight / spread).to(torch.float8_e4m3fn)
    weight.copy_(rounded.float() * spread)
    return {name: rounded, f"{name}_scale_inv": scales}


def mxfp4(folder):
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return store(folder, "gpt_oss", config, as_mxfp4, intermediate_size=64)


def fp8(folder):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    return store(folder, "llama", config, as_fp8)


def with_bitsandbytes(folder, **options):
    store(folder / "plain", "llama", None, hidden_size=64, intermediate_size=64)
    config = transformers.BitsAndBytesConfig(**options)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder / "plain", quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    tokenizer_for("qwen2_5").save_pretrained(folder)
    return model


def nf4(folder):
    from bitsandbytes.functional import dequantize_4bit

    stored = with_bitsandbytes(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
    for name, module in stored.named_modules():
        if is_quantized(module):
            model.get_submodule(name).weight.data = dequantize_4bit(
                module.weight.data, module.weight.quant_state
            )
    return model


def int8(folder):
    """Each row has a scale."""
    with_bitsandbytes(folder, load_in_8bit=True)
    stored = load_file(folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
    for name, module in model.named_modules():
        if f"{name}.SCB" in stored:
            module.weight.data = stored[f"{name}.weight"] * stored[f"{name}.SCB"][:, None] / 127
    return model


def loaded(folder, **settings):
    return load_policy(ModelSettings(name=str(folder), device="cpu", layout="flat", **settings))


@pytest.mark.parametrize(
    "make", [mxfp4, fp8, *(pytest.param(f, marks=pytest.mark.integration) for f in (nf4, int8))]
)
def test_it_is_expanded_to_the_weights_that_it_stands_for(make, tmp_path):
    expected = make(tmp_path / "stored")
    policy = loaded(tmp_path / "stored")
    assert policy.trained.keys() == dict(expected.named_parameters()).keys()
    assert {weight.dtype for weight in policy.trained.values()} == {torch.float32}
    assert torch.allclose(logits_of(policy.network.model), logits_of(expected), atol=1e-4)

    policy.export(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved" / "config.json").read_text()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.allclose(logits_of(saved), logits_of(expected), atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize(("make", "quantization"), [(mxfp4, None), (fp8, None), (nf4, "nf4")])
def test_lora_trains_on_it_across_a_resume(make, quantization, recipe, tmp_path):
    expected = make(tmp_path / "stored")
    keys = {"model": {"name": str(tmp_path / "stored"), "lora_rank": 2, "quantization": quantization}}
    train(recipe, overrides=keys | {"steps": 1}, out=tmp_path / "run")
    summary = train(recipe, overrides=keys | {"steps": 2}, out=tmp_path / "run", resume=True)
    assert len(metrics_of(tmp_path / "run")) == 2
    trained = transformers.AutoModelForCausalLM.from_pretrained(summary.model)
    change = (logits_of(trained) - logits_of(expected)).norm() / logits_of(expected).norm()
    assert 1e-4 < change < 0.5


@pytest.mark.parametrize(
    ("stored", "quantization", "steps"),
    [
        ({"quant_method": "gptq", "bits": 4}, None, "with gptq.*unquantized model"),
        ({"quant_method": "awq", "bits": 4}, None, "with awq.*unquantized model"),
        ({"quant_method": "compressed-tensors"}, None, "with compressed-tensors.*unquantized model"),
        ({"quant_method": "of-next-year"}, None, "with of-next-year"),  # `transformers` would ignore it
        ({"quant_method": "mxfp4"}, "nf4", "with mxfp4.*Leave it out"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "nf4", "Set it to fp4"),
    ],
)
def test_any_other_is_refused_by_its_configuration_alone(stored, quantization, steps, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": stored}))
    with pytest.raises(InputError, match=steps):
        loaded(tmp_path, quantization=quantization, lora_rank=2)
