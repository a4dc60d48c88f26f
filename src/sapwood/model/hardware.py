"""The device and the number type, chosen from the machine."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from sapwood.config.models import ModelSettings
from sapwood.core.errors import InputError, SapwoodError

BYTES_PER_GB = 1e9
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# Where a container finds its limit of memory, under version 2 of Linux's control groups and under version 1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Hardware:
    """Where a model runs, and in which number type it computes."""

    device: torch.device
    dtype: torch.dtype  # of the arithmetic; weights that are trained stay in float32
    is_int16: bool = False  # whether a CPU rounds the factors of its large matrix products to 16 bits

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def tokens_per_pass(self) -> int:
        """The tokens of one forward pass: enough to keep the device busy, as more would only cost memory."""
        if self.is_int16:  # each pass rounds the weights anew, and the optimiser has left room
            return 1536
        return 768 if self.is_cpu else 4096

    @property
    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    @property
    def dtype_name(self) -> str:
        return "int16" if self.is_int16 else str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{self.device.type}, {self.dtype_name}"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor from the host, without waiting for the work that is queued on a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def tensor_on(device: torch.device, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    return to_device(torch.as_tensor(values, dtype=dtype), device)


def available_memory_bytes() -> int:
    """Return how much more main memory this process could take, within any container's limit."""
    available = psutil.virtual_memory().available
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            available = min(available, int(file.read_text()) - psutil.Process().memory_info().rss)
    return available


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # On devices other than CUDA, torch raises a plain RuntimeError.
    return any(words in str(error) for words in ("out of memory", "can't allocate memory"))


@contextmanager
def if_out_of_memory(replacement: SapwoodError) -> Iterator[None]:
    """Raise `replacement`, which names a fix, if memory runs out within the block."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise replacement from error
        raise


def with_resolved_hardware(settings: ModelSettings) -> ModelSettings:
    """Replace `auto` by this machine's choices, for a process that might choose otherwise."""
    hardware = choose_hardware(settings)
    dtype = hardware.dtype_name if settings.dtype == "auto" else settings.dtype
    return settings.model_copy(update={"device": hardware.device.type, "dtype": dtype})


def choose_hardware(settings: ModelSettings) -> Hardware:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device: str = settings.device
    if device == "auto":
        device = next(name for name in present if present[name])
    if not present[device]:
        raise InputError(f"model.device is {device}, but torch finds none here. Set model.device=auto.")
    if settings.dtype == "int16":
        if device != "cpu":
            raise InputError(f"model.dtype=int16 is for a CPU, not {device}. Set model.dtype=auto.")
        return Hardware(torch.device(device), torch.float32)  # until the model has passed its checks in that
    if settings.dtype != "auto":
        return Hardware(torch.device(device), getattr(torch, settings.dtype))
    # Most CPUs, and GPUs before Ampere, only emulate bfloat16, and are several times slower in it.
    native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware(torch.device(device), torch.bfloat16 if native else torch.float32)
