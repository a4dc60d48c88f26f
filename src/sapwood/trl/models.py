"""The trainer's `model`: a plain one of `transformers` or `peft`, which holds the trained weights."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from sapwood.chat.template import has_option
from sapwood.core.errors import InputError, first_line
from sapwood.model.hub import explain_failure
from sapwood.model.policy import Policy
from sapwood.trl.config import GRPOConfig

log = logging.getLogger(__name__)

_DROPOUT_KEYS = ("attention_dropout", "hidden_dropout", "resid_pdrop", "attn_pdrop", "embd_pdrop", "dropout")


def load_plain_model(model: Any, args: GRPOConfig, quantization_config: Any, peft_config: Any) -> Any:
    """Load it if it is a name, and add any adapters, as TRL does."""
    if isinstance(model, str):
        model = _from_name(model, args, quantization_config)
    elif args.model_init_kwargs or quantization_config:
        raise InputError("model_init_kwargs and quantization_config are for a model's name. Leave them out.")
    if peft_config is not None:
        import peft  # slow to import

        if isinstance(model, peft.PeftModel):
            raise InputError("The model has an adapter already. Leave peft_config out, or merge that first.")
        model = peft.get_peft_model(model, peft_config)
    _check_model(model, args)
    return model


def load_processor_of(model: Any, args: GRPOConfig) -> Any:
    takes_images = type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoProcessor if takes_images else transformers.AutoTokenizer
    try:
        return kind.from_pretrained(
            model.config.name_or_path, trust_remote_code=args.trust_remote_code, mistral_format=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"No tokenizer was found: {first_line(error)}. Give processing_class.") from None


def known_options(options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
    """Leave out the `chat_template_kwargs` that the template does not read, as TRL ignores them."""
    template = str(processor.chat_template)
    known = {name: value for name, value in options.items() if has_option(template, name)}
    for name in options.keys() - known:
        log.warning("chat_template_kwargs has %s, which this model's chat template does not read.", name)
    return known


def share_weights(model: Any, policy: Policy) -> None:
    """Let the user's model hold the policy's tensors, so that it learns too and takes no more memory."""
    ours = dict(policy.network.model.named_parameters())
    adapter = getattr(model, "active_adapter", None) if hasattr(model, "get_base_model") else None
    base = model.get_base_model() if adapter else model
    decoder = set(base.get_decoder().parameters())
    for name, weight in base.named_parameters():
        twin = ours.get(name.replace(f".{adapter}.", ".default."))
        is_trained = twin is not None and twin.requires_grad
        # Outside the decoder lie the towers for images and sound, which are never trained.
        if is_trained != weight.requires_grad and (is_trained or weight in decoder):
            raise _trained_otherwise(name, is_frozen=is_trained)
        if twin is not None and twin.shape == weight.shape and not hasattr(twin, "quant_state"):
            weight.data = twin.data
    device = policy.hardware.device
    model.to(device)
    is_mixed = {torch.float32, torch.bfloat16} <= {weight.dtype for weight in base.parameters()}
    if is_mixed and "forward" not in vars(base):  # as `accelerate` does for TRL
        base.forward = torch.autocast(device.type, torch.bfloat16)(base.forward)


def _trained_otherwise(name: str, *, is_frozen: bool) -> InputError:
    return InputError(
        f"{name} is {'frozen' if is_frozen else 'trainable'}, and Sapwood trains all weights or just what an "
        "adapter has. Choose them by peft_config, and load an adapter with is_trainable=True.",
        "model",
    )


def as_reward_function(reward: Any, tokenizer: Any, args: GRPOConfig) -> Callable[..., Any]:
    """Return a function as it is, and a reward model or its name as a function that calls it."""
    if isinstance(reward, str):
        options = {"num_labels": 1, "trust_remote_code": args.trust_remote_code}
        reward = transformers.AutoModelForSequenceClassification.from_pretrained(reward, **options)
    if not isinstance(reward, torch.nn.Module):
        return reward
    reward_model: Any = reward.eval()
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(reward_model.config.name_or_path)
    template_options: Any = args.chat_template_kwargs or {}

    @torch.no_grad()
    def score(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        scores = []
        for prompt, completion in zip(prompts, completions, strict=True):
            text = prompt + completion
            if not isinstance(text, str):
                text = tokenizer.apply_chat_template(text, tokenize=False, **template_options)
            inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt").to(reward_model.device)
            scores.append(reward_model(**inputs).logits[0, 0].item())
        return scores

    score.__name__ = reward_model.config.name_or_path.rpartition("/")[2] or "reward_model"
    return score


def _from_name(name: str, args: GRPOConfig, quantization_config: Any) -> Any:
    given = args.model_init_kwargs or {}
    options = json.loads(given) if isinstance(given, str) else dict(given)
    for key in ("attn_implementation", "use_kernels"):  # Sapwood has its own
        options.pop(key, None)
    options.setdefault("dtype", options.pop("torch_dtype", "float32"))
    options.setdefault("trust_remote_code", args.trust_remote_code)
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    try:
        config = transformers.AutoConfig.from_pretrained(name, revision=options.get("revision"))
        is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError, TypeError) as error:
        cause = explain_failure(error, name, "Check its name.")
        raise InputError(f"Cannot load the model {name}: {cause}", "model") from error


def _check_model(model: Any, args: GRPOConfig) -> None:
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"model is a {type(model).__name__}. Give a name, or a model of transformers.", "model"
        )
    config = model.config.get_text_config()
    frozen = [name for name, weight in model.get_decoder().named_parameters() if not weight.requires_grad]
    if frozen and not hasattr(model, "get_base_model"):
        raise _trained_otherwise(frozen[0], is_frozen=True)
    if not args.disable_dropout and any(vars(config).get(key) for key in _DROPOUT_KEYS):
        raise InputError(
            "The model has dropout, which would make the learner differ from the sampler. "
            "Set disable_dropout=True."
        )
    if args.router_aux_loss_coef is None and vars(config).get("router_aux_loss_coef"):
        raise InputError("There is no loss that balances the model's experts. Set router_aux_loss_coef=0.")
