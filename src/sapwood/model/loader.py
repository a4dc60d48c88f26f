"""Loads a model and its processor, from the hub or a folder."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from sapwood.config.models import ModelSettings
from sapwood.config.objects.files import shown
from sapwood.core.allocator import mapping_large_blocks
from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.core.extras import require
from sapwood.core.quiet import quiet_transformers
from sapwood.model import adapter_folder
from sapwood.model.adapter_folder import Adapter, read_adapter
from sapwood.model.adapter_merge import merge_adapter
from sapwood.model.hub import Source, explain_failure
from sapwood.model.quantization import finish_loading, loading_options, stored_quantization

_ANY_MODEL = "Give a Hugging Face id, a folder, or tiny, which needs no download."
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_DIGEST_VALUES = 4096  # about so many of each tensor go into the digest


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    processor: Any  # for a model of text, its tokenizer
    digest: str
    merged_adapters: tuple[str, ...] = ()


def load_model(settings: ModelSettings, dtype: torch.dtype) -> LoadedModel:
    """Load `model.name`. If that is an adapter, load its base and merge it in."""
    name = settings.name
    if Path(name, "run.json").is_file() and not Path(name, "config.json").exists():
        raise InputError(
            f"model.name: {name} is a run folder. Name its model, {Path(name, 'model')}.", "model"
        )
    if Path(name, "state.json").is_file() and Path(name, "weights.safetensors").is_file():
        raise InputError(f"{name} is a checkpoint. Make a model of it with `sapwood export`.", "model")
    source = Source(name, settings.revision)
    adapters = _adapters_beneath(source)
    if adapters and settings.quantization:
        raise InputError(
            f"model.name: the adapter {name} cannot be merged into 4-bit weights. "
            "Name its base there, and give the adapter as model.adapter.",
            "model",
        )
    tokenizer_from = _tokenizer_source(settings, adapters)
    if not adapters:
        with _failing_as(f"cannot load {name} as a causal language model", _ANY_MODEL, name):
            model, processor = _load(settings, dtype, source, tokenizer_from)
        return LoadedModel(model, processor, weights_digest(model))

    lowest = adapters[-1]
    problem = f"{lowest.name} is an adapter, and its base {lowest.base} cannot be loaded"
    with _failing_as(problem, lowest.fix, lowest.base), _without_adapter(lowest) as base:
        model, processor = _load(settings, dtype, base, tokenizer_from)

    # The digest is of the parts. A merge's last bits depend on the machine and the number type, and a
    # resume may change those.
    digests = [weights_digest(model)]
    for adapter in reversed(adapters):
        fix = f"Check that its files are whole, and that it was trained on {adapter.base}."
        with _failing_as(f"cannot merge the adapter {adapter.name} into its base", fix, adapter.name):
            model, adapter_digest = merge_adapter(model, adapter)
            if file := Source(adapter.name, adapter.revision).find("generation_config.json"):
                model.generation_config = transformers.GenerationConfig.from_pretrained(file.parent)
        digests.append(adapter_digest)
    return LoadedModel(model, processor, digest(digests), tuple(adapter.name for adapter in adapters))


def load_processor(settings: ModelSettings) -> Any:
    """Load the processor that `load_model` would, and no weights."""
    source = Source(settings.name, settings.revision)
    adapters = _adapters_beneath(source)
    base = _base_of(adapters[-1]) if adapters else source
    with _failing_as(f"cannot load the tokenizer of {settings.name}", _ANY_MODEL, base.name):
        return _load_processor(settings, base, _tokenizer_source(settings, adapters))


def weights_digest(model: Any) -> str:
    """Tell models apart by a sample of each tensor, as hashing gigabytes would delay every start."""
    samples = hashlib.sha256()
    for weight in model.parameters():
        values = weight.detach().flatten()
        stride = max(1, len(values) // _DIGEST_VALUES)
        rounded = values[::stride].bfloat16().float()  # so that it is the same in either number type
        samples.update(rounded.cpu().numpy().tobytes())
    return digest(model.config.model_type, samples.hexdigest())


def _load(
    settings: ModelSettings, dtype: torch.dtype, source: Source, tokenizer_from: Source
) -> tuple[Any, Any]:
    name = source.name
    if Path(name).is_absolute() and not Path(name).exists():
        raise FileNotFoundError("there is no such folder")
    needs_download = source.needs_download
    config = transformers.AutoConfig.from_pretrained(name, **source.options)
    stored = stored_quantization(config)
    options = source.options | loading_options(settings, dtype, stored)
    processor = _load_processor(settings, source, tokenizer_from)
    takes_images = _is_vision_language(source)
    kind = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    # Quantizing makes several temporary copies of each weight.
    allocating = mapping_large_blocks() if settings.quantization else contextlib.nullcontext()
    with quiet_transformers(keep_bars=needs_download), allocating:
        model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
        if report["missing_keys"]:  # `transformers` has filled them with random numbers
            raise InputError(
                f"model.name: {shown(name)} lacks the weight {min(report['missing_keys'])}. "
                "Name a whole causal language model.",
                "model",
            )
        finish_loading(model, settings, dtype, stored)
    return model, processor


def _load_processor(settings: ModelSettings, model: Source, source: Source) -> Any:
    if _is_vision_language(model):
        return _image_processor(source if source.has_any(PROCESSOR_FILES) else model, settings)
    if settings.processor:
        raise InputError(f"{settings.name} takes no images here. Remove model.processor.", "model")
    name = source.name
    if (
        Path(name, "config.json").is_file()
        and not any(Path(name).glob("*token*"))
        and not source.has_any(_TOKENIZER_FILES)
    ):
        raise InputError(f"There is no tokenizer in {shown(name)}. Give one as model.tokenizer.", "model")
    if source == model:
        return transformers.AutoTokenizer.from_pretrained(name, **source.tokenizer_options)
    if settings.tokenizer:
        with _failing_as(f"cannot load the tokenizer {name}", "Check model.tokenizer.", name):
            return transformers.AutoTokenizer.from_pretrained(name, **source.tokenizer_options)
    # An adapter has no configuration, from which the tokenizer's class may follow.
    config = transformers.AutoConfig.from_pretrained(model.name, **model.options)
    return transformers.AutoTokenizer.from_pretrained(name, config=config, **source.tokenizer_options)


def _adapters_beneath(source: Source) -> list[Adapter]:
    """List the adapters from `source` down to the one on a whole model. A whole model has none."""
    adapters: list[Adapter] = []
    while file := source.find(adapter_folder.CONFIG):
        adapter = read_adapter(source.name, file, source.revision)
        adapters.append(adapter)
        if adapter.holds_its_base:
            break
        if len(adapters) > adapter_folder.MAX_DEPTH:
            raise InputError(
                f"model.name: {adapters[0].name} is an adapter on more than {adapter_folder.MAX_DEPTH} "
                f"others, or on itself. {adapters[0].fix}",
                "model",
            )
        source = _base_of(adapter)
    return adapters


def _base_of(adapter: Adapter) -> Source:
    return Source(adapter.base, adapter.config.get("revision"))


def _tokenizer_source(settings: ModelSettings, adapters: Sequence[Adapter]) -> Source:
    """Prefer `model.tokenizer`, and then that of the topmost adapter with one, which may have new tokens."""
    if settings.tokenizer and settings.tokenizer != settings.name:
        return Source(settings.tokenizer)
    for adapter in adapters:
        source = Source(adapter.name, adapter.revision)
        if source.has_any(_TOKENIZER_FILES):
            return source
    return _base_of(adapters[-1]) if adapters else Source(settings.name, settings.revision)


@contextlib.contextmanager
def _without_adapter(adapter: Adapter) -> Iterator[Source]:
    """Yield a source from which the adapter's base loads alone."""
    if not adapter.holds_its_base:
        yield _base_of(adapter)
        return
    # `transformers` would load an adapter that lies beside the weights, and freeze both.
    with tempfile.TemporaryDirectory(prefix="sapwood-base-") as links:
        for file in Path(adapter.name).resolve().iterdir():
            if file.name != adapter_folder.CONFIG:
                Path(links, file.name).symlink_to(file)
        yield Source(links)


@contextlib.contextmanager
def _failing_as(problem: str, fix: str, name: str) -> Iterator[None]:
    """`name` is what the block loads. If the Hub refuses it, the steps for that replace `fix`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each of the hub, the tokenizers and safetensors has errors of its own
        raise InputError(f"model.name: {problem}: {explain_failure(error, name, fix)}", "model") from error


def _is_vision_language(source: Source) -> bool:
    """Say whether it takes images. One that also loads as a text model, like Gemma 3, is used as that."""
    try:
        kind = type(transformers.AutoConfig.from_pretrained(source.name, **source.options))
    except (OSError, ValueError):  # the fault shows in loading
        return False
    return (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def _image_processor(source: Source, settings: ModelSettings) -> Any:
    require("PIL", "vision")
    processor = transformers.AutoProcessor.from_pretrained(
        source.name, **source.tokenizer_options, **settings.processor
    )
    known = {*processor.to_dict(), *processor.image_processor.to_dict()}
    unknown = sorted(settings.processor.keys() - known)
    if unknown:
        raise InputError(
            f"model.processor.{unknown[0]} is no option of this model's processor, which has: "
            f"{', '.join(sorted(known))}.",
            "model",
        )
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor
