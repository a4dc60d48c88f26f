"""The model being trained: its LoRA adapters, its reference weights, and saving."""

import contextlib
import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.chat.images import tokenizer_of
from sapwood.config.models import ModelSettings
from sapwood.config.objects.models import own_weights
from sapwood.core.errors import InputError
from sapwood.core.quiet import quiet_transformers
from sapwood.model.activations import Activations, OutputRows
from sapwood.model.cpu.rounding import UnfitForInt16, in_int16
from sapwood.model.cpu.tuning import is_batch_invariant, tune_for_cpu, tune_layers
from sapwood.model.cpu.upcast import EMULATES_BFLOAT16, use_upcast_linears
from sapwood.model.gpu.tuning import tune_for_gpu
from sapwood.model.hardware import choose_hardware, if_out_of_memory
from sapwood.model.loader import load_model, weights_digest
from sapwood.model.lora import add_lora
from sapwood.model.probe import build_network
from sapwood.model.quantization import is_quantized, save_merged
from sapwood.model.tensor_files import fill, stored_buffers
from sapwood.model.vision import Vision, freeze_encoder

DEFAULT_CONTEXT = 8192  # for a model that states no limit


@dataclass(frozen=True)
class WeightsKey:
    """Identifies the weights at one moment. A KV cache is valid for one key only."""

    model: str
    adapter: str | None
    version: int


class Policy:
    """A model on its device, with its tokenizer. The sampler and the learner share these weights."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        settings: ModelSettings,
        seed: int = 0,
        *,
        tuned: bool = True,
        prefers_int16: bool = False,
        digest: str | None = None,
        merged_adapters: Sequence[str] = (),
    ) -> None:
        """With `prefers_int16`, float32 on a CPU gives way to int16 if the model would gain by it."""
        self.settings = settings
        self.hardware = choose_hardware(settings)
        self.processor = processor
        self.tokenizer = tokenizer_of(processor)
        self.version = 0  # the number of updates so far
        self.digest = digest or weights_digest(model)
        self.merged_adapters = merged_adapters  # that `model.name` had on top of its base
        self.reference: dict[str, torch.Tensor] = {}  # the reference model's trained weights, if it has one
        self.reusable_outputs: OutputRows = {}  # what the sampler can keep of a forward pass
        self.activations: Activations | None = None  # where it keeps that, if an update will follow

        self._cast_weights: dict[torch.nn.Module, torch.nn.Parameter] = {}

        vision = None
        if processor is not self.tokenizer:  # then it takes images too
            vision = Vision(model, processor, self.hardware)
            freeze_encoder(model)
        self._language_model = model.get_decoder() if vision else model
        self._adapters: Any = None
        if settings.has_lora:
            # A model that is used for text alone may still hold towers for images or sound.
            has_towers = vision or model.config.get_text_config() is not model.config
            adapted = model.get_decoder() if has_towers else model
            self._adapters = add_lora(model, adapted, settings, seed)

        too_large = InputError(f"{settings.name} does not fit the device. Set model.lora_rank=16.", "model")
        with if_out_of_memory(too_large):
            model.to(self.hardware.device)
        # Its checks run the model, so this comes after the adapters and the move to the device.
        self.network = build_network(model, self.hardware, settings.layout, vision)
        if tuned and self.hardware.is_cpu:
            self._tune_for_cpu(prefers_int16)
        if self.hardware.device.type == "cuda" and settings.layout == "auto":
            self.network = tune_for_gpu(self.network, with_layers=tuned)

    def _tune_for_cpu(self, prefers_int16: bool) -> None:
        if self.hardware.dtype != torch.float32:
            if EMULATES_BFLOAT16:
                use_upcast_linears(self.network.model)
            return
        self.network = tune_for_cpu(self.network, with_kernels=self.settings.layout != "blocks")
        is_named = self.settings.dtype == "int16"
        # Rounding would magnify last bits that depend on the batch, and such a run would not repeat.
        if is_named or (prefers_int16 and is_batch_invariant(self.network, self.layers)):
            try:
                self.network = in_int16(self.network, self.layers)
            except UnfitForInt16 as error:
                if is_named:
                    problem = f"{self.settings.name} cannot compute in int16: {error}"
                    raise InputError(f"{problem}. Set model.dtype=auto.", "model") from error
            self.hardware = self.network.hardware
        self.reusable_outputs = tune_layers(self.network, self.layers)

    def clear_gradients(self) -> None:
        """Free the gradients, but for those of the embedding and the head, which are set to zero."""
        # The vocabulary's gradients are large, so they stay, and each micro-batch adds to them in place.
        model = self.network.model
        kept = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        for weight in self.trained.values():
            if weight not in kept:
                weight.grad = None
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.grad.zero_()

    @property
    def key(self) -> WeightsKey:
        adapter = self._adapters.active_adapter if self._adapters else None
        return WeightsKey(self.digest, adapter, self.version)

    @property
    def trained(self) -> dict[str, torch.nn.Parameter]:
        """The weights that training changes, by name. Under LoRA these are the adapters."""
        return {
            name: weight for name, weight in self.network.model.named_parameters() if weight.requires_grad
        }

    @property
    def lora_rank(self) -> int:
        """The highest rank of any adapter, or 0 without LoRA."""
        if not self._adapters:
            return 0
        config = self._adapters.active_peft_config
        return max([config.r, *config.rank_pattern.values()])

    @property
    def layers(self) -> list[Any]:
        """The transformer blocks of the language model."""
        modules = self._language_model.modules()
        return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]

    @property
    def vocabulary(self) -> int:
        return self.network.model.get_input_embeddings().num_embeddings

    @property
    def stop_ids(self) -> list[int]:
        listed = self.network.model.generation_config.eos_token_id
        return [listed] if isinstance(listed, int) else list(listed or ())

    @property
    def context_limit(self) -> int:
        config = self.network.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this it switches frequencies for the whole pass, so a token would depend on its neighbours.
            return rope["original_max_position_embeddings"]
        limit = getattr(config, "max_position_embeddings", None) or 0
        return limit if limit > 0 else DEFAULT_CONTEXT

    def freeze_reference(self) -> None:
        """Make the present weights the reference model."""
        self.reference = {name: weight.detach().clone() for name, weight in self.trained.items()}

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Swap the reference weights in for a while. No tensor is copied, and no second model is held."""

        def swap() -> None:
            for name, weight in self.trained.items():
                weight.data, self.reference[name] = self.reference[name], weight.data

        swap()
        try:
            yield
        finally:
            swap()

    @contextlib.contextmanager
    def in_compute_dtype(self) -> Iterator[None]:
        """Cast the linear layers' float32 master weights once for sampling, or every pass would cast them."""
        masters = {
            module: module.weight
            for layer in (*self.layers, self.network.model.get_output_embeddings())
            for module in layer.modules()
            if isinstance(module, torch.nn.Linear)
            and module.weight.dtype != self.hardware.dtype
            and not is_quantized(module)
        }
        # CUDA graphs read the copies by their addresses, so there they stay from one sampling to the next.
        copies = self._cast_weights if self.network.sparse_attention else {}
        try:
            for linear, master in masters.items():
                if linear not in copies:
                    copy = torch.empty_like(master, dtype=self.hardware.dtype)
                    copies[linear] = torch.nn.Parameter(copy, requires_grad=False)
                linear.weight = copies[linear].copy_(master.detach())
            yield
        finally:
            for linear, master in masters.items():
                linear.weight = master

    def checkpoint_layers(self, on: bool) -> None:
        """Recompute each layer in the backward pass. The switch in `transformers` would turn dropout on."""
        if on and not self.layers:
            raise InputError(
                "This model has no layers to checkpoint. Set learner.gradient_checkpointing=false."
            )
        for layer in self.layers:
            if getattr(layer.forward, "func", None) is _checkpointed:  # an earlier stage wrapped it
                layer.forward = layer.forward.args[0]
            if on:
                layer.forward = functools.partial(_checkpointed, layer.forward)

    def load_trained(self, file: Path) -> None:
        """Take the trained weights from a checkpoint's file."""
        fill(self.trained, file)
        self.version += 1  # so that samplers elsewhere fetch them

    def save_trained(self, folder: Path, dtype: torch.dtype) -> None:
        """Save what an inference server needs of an update: the adapter, or the whole model in `dtype`."""
        if not self._adapters:
            self._save_whole(folder, dict(self.network.model.named_parameters()), dtype)
            return
        with quiet_transformers():
            self._adapters.save_pretrained(folder, save_embedding_layers=False)

    def save_frozen(self, folder: Path, dtype: torch.dtype) -> None:
        """Save the whole model beneath the adapters, for an inference server."""
        self._save_whole(folder, self._frozen, dtype)

    def _save_whole(self, folder: Path, weights: dict[str, torch.nn.Parameter], dtype: torch.dtype) -> None:
        model = self.network.model
        cast = {name: weight.detach().to("cpu", dtype) for name, weight in weights.items()}
        with quiet_transformers():
            model.save_pretrained(folder, state_dict=cast | stored_buffers(model))

    def share_frozen_weights(self, other: "Policy") -> None:
        """Drop our own copy of each frozen weight that `other` has too, if both began as the same model."""
        if other.digest != self.digest:
            return
        theirs = other._frozen
        for name, weight in self._frozen.items():
            twin = theirs.get(name)
            if twin is None or twin.dtype != weight.dtype or twin.device != weight.device:
                continue
            if twin.equal(weight):  # the digest covers only a sample of each tensor
                weight.data = twin.data

    @property
    def _frozen(self) -> dict[str, torch.nn.Parameter]:
        """The weights that are not trained, by the names that they would have without adapters."""
        named = self.network.model.named_parameters()
        return {name.replace(".base_layer", ""): weight for name, weight in named if not weight.requires_grad}

    def export_adapter(self, folder: Path, base: str) -> None:
        """Save the adapter for plain `peft`, with the name under which its base is found."""
        self._adapters.active_peft_config.base_model_name_or_path = base
        self._adapters.active_peft_config.revision = self.settings.revision
        self._adapters.save_pretrained(folder, save_embedding_layers=False)
        self.processor.save_pretrained(folder)

    def export_base(self, folder: Path) -> None:
        """Save the model beneath the adapter, as it was before any quantizing."""
        if not self.merged_adapters:
            shutil.copytree(self.settings.name, folder)
            return
        with quiet_transformers():
            self.network.model.save_pretrained(folder, state_dict=own_weights(self.network.model))

    def export(self, folder: Path, *, keep_sampling: bool = True) -> None:
        """Save for plain `transformers`. Adapters are merged in for good, so this ends training."""
        model = self.network.model
        self._cast_weights.clear()
        if any(map(is_quantized, model.modules())):
            save_merged(model, folder)
            self.processor.save_pretrained(folder)
            return
        if self._adapters:
            # Merge in float32, as bfloat16 would round much of what they learnt away. Do it in main memory,
            # which has room for that, and in a copy, as other roles may share the weights beneath.
            for weight in self._adapters.parameters():
                weight.data = weight.data.to("cpu", torch.float32, copy=True)
            model = self._adapters.merge_and_unload()
        with quiet_transformers():
            model.save_pretrained(folder)
            self.processor.save_pretrained(folder)
        if not keep_sampling:
            return
        if self._adapters:
            for weight in model.parameters():
                weight.data = weight.data.to(self.hardware.dtype)
        model.to(self.hardware.device)


def load_policy(
    settings: ModelSettings,
    seed: int = 0,
    *,
    frozen: bool = False,
    tuned: bool = True,
    prefers_int16: bool = False,
) -> Policy:
    """Load a policy. A `frozen` one only samples. One that is not `tuned` for a CPU keeps its layers."""
    # Small updates vanish in bfloat16, so only weights that stay frozen are held in it.
    dtype = choose_hardware(settings).dtype if settings.has_lora or frozen else torch.float32
    loaded = load_model(settings, dtype)
    policy = Policy(
        loaded.model,
        loaded.processor,
        settings,
        seed,
        tuned=tuned,
        prefers_int16=prefers_int16,
        digest=loaded.digest,
        merged_adapters=loaded.merged_adapters,
    )
    if frozen:
        loaded.model.requires_grad_(False)
    return policy


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
