"""The command that starts each kind of server, with the flags that training needs."""

import json
from dataclasses import dataclass
from pathlib import Path

from sapwood.core.addresses import LOOPBACK
from sapwood.core.errors import InputError

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that it accepts
_ADAPTERS = "2"  # replies in flight end on the old one


@dataclass(frozen=True)
class ServerNeeds:
    """What a run needs of the server that it starts."""

    model: Path
    dtype: str
    port: int
    key: str
    context_tokens: int | None  # None for as many as fit
    lora_rank: int  # 0 if all weights are sent
    is_on_cpu: bool
    memory_share: float | None  # of the device, if it does not have that to itself
    sleeps: bool  # during updates


@dataclass(frozen=True)
class ServerCommand:
    arguments: list[str]  # of Python
    environment: dict[str, str]  # the key is never an argument, which any user could read


def vllm_command(needs: ServerNeeds) -> ServerCommand:
    context = str(needs.context_tokens or "auto")
    arguments = ["-m", "vllm.entrypoints.openai.api_server", "--model", str(needs.model)]
    arguments += ["--host", LOOPBACK, "--port", str(needs.port), "--allowed-origins", "[]"]
    arguments += ["--dtype", needs.dtype, "--max-model-len", context]
    arguments += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    environment = {"VLLM_API_KEY": needs.key, "VLLM_HOST_IP": LOOPBACK, "VLLM_NO_USAGE_STATS": "1"}
    if needs.lora_rank:
        if needs.lora_rank > _VLLM_RANKS[-1]:
            raise InputError(f"vLLM takes adapters up to rank {_VLLM_RANKS[-1]}. Lower model.lora_rank.")
        rank = next(rank for rank in _VLLM_RANKS if rank >= needs.lora_rank)
        arguments += ["--enable-lora", "--max-loras", _ADAPTERS, "--max-lora-rank", str(rank)]
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if needs.sleeps or not needs.lora_rank:
        environment["VLLM_SERVER_DEV_MODE"] = "1"
    if needs.sleeps:
        arguments.append("--enable-sleep-mode")
    if needs.memory_share:
        arguments += ["--gpu-memory-utilization", f"{needs.memory_share:.2f}"]
    if needs.is_on_cpu:
        # After part of a prompt it rewinds the request's seeded generator, which a CPU's cannot do.
        arguments += ["--no-enable-chunked-prefill", "--enforce-eager"]
    return ServerCommand(arguments, environment)


def sglang_command(needs: ServerNeeds) -> ServerCommand:
    keys = needs.model.with_name("keys.yaml")
    keys.touch(mode=0o600)
    keys.write_text(json.dumps({"api-key": needs.key, "admin-api-key": needs.key}), encoding="utf-8")
    arguments = ["-m", "sglang.launch_server", "--config", str(keys), "--model-path", str(needs.model)]
    arguments += ["--host", LOOPBACK, "--port", str(needs.port), "--dtype", needs.dtype]
    if needs.context_tokens:
        arguments += ["--context-length", str(needs.context_tokens)]
    if needs.lora_rank:
        arguments += [
            "--enable-lora",
            "--lora-target-modules",
            "all",
            "--max-lora-rank",
            str(needs.lora_rank),
        ]
    if needs.memory_share:
        arguments += ["--mem-fraction-static", f"{needs.memory_share:.2f}"]
    if needs.is_on_cpu:
        arguments += ["--device", "cpu"]
    return ServerCommand(arguments, {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0"})


COMMANDS = {"vllm": vllm_command, "sglang": sglang_command}
