"""A `peft` adapter as `model.name`: what it says about the model beneath it. It loads no weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError

CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"
MAX_DEPTH = 8  # adapters on top of each other
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Adapter:
    """A stored adapter and its adapter_config.json."""

    name: str  # a folder or a Hugging Face id
    config: dict[str, Any]
    revision: str | None = None  # its own. The one in `config` is that of its base

    @property
    def holds_its_base(self) -> bool:
        """Whether the whole model lies in the same folder."""
        folder = Path(self.name)
        has_weights = any(any(folder.glob(pattern)) for pattern in _WHOLE_WEIGHTS)
        return has_weights and (folder / "config.json").is_file()

    @property
    def base(self) -> str:
        """The folder or the Hugging Face id of the model beneath it."""
        if self.holds_its_base:
            return self.name
        base = self.config.get(BASE_KEY)
        if not base or not isinstance(base, str):
            raise InputError(f"model.name: the adapter {self.name} names no base model. {self.fix}", "model")
        # A relative path was written from where the adapter was trained, which is often beside it.
        folder = Path(self.name).resolve()
        for candidate in (Path(base), folder.parent / base, folder / base):
            if candidate.is_dir():
                return str(candidate)
        return base

    @property
    def fix(self) -> str:
        """What an error tells the user to do when the base is wrong."""
        return f"Set {BASE_KEY} in {Path(self.name, CONFIG)} to the base's folder or Hugging Face id."


def trainable_adapter(folder: str) -> Adapter:
    """Read `model.adapter`, and refuse one that cannot be trained and given back as it is."""
    file = Path(folder, CONFIG)
    if not file.is_file():
        raise InputError(f"model.adapter: {folder} has no {CONFIG}. Name an adapter's folder.", "model")
    adapter = read_adapter(folder, file)
    config = adapter.config
    if config.get("peft_type") != "LORA":
        raise InputError(
            f"model.adapter is of the type {config.get('peft_type')}. Give a LoRA adapter.", "model"
        )
    if config.get("layer_replication"):
        raise InputError("model.adapter has layer_replication, which changes the base. Remove it.", "model")
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise InputError(
            f"model.adapter has init_lora_weights={config['init_lora_weights']}, which would change the "
            "base or need data. Use True or gaussian.",
            "model",
        )
    return adapter


def read_adapter(name: str, file: Path, revision: str | None = None) -> Adapter:
    """Read the adapter `name`, whose adapter_config.json is at `file`."""
    try:
        config = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"model.name: cannot read {file}: {error}. Restore it.", "model") from None
    if not isinstance(config, dict):
        raise InputError(f"model.name: {file} is not the configuration of an adapter. Restore it.", "model")
    return Adapter(name, config, revision)
