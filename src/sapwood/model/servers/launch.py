"""Starts the inference server of a recipe that names a kind and no URL."""

import contextlib
import logging
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from sapwood.config.placement import SamplerSettings
from sapwood.config.settings import Recipe
from sapwood.core.addresses import INTERFACE_VARIABLES, LOOPBACK, LOOPBACK_INTERFACE, free_port
from sapwood.core.cache import cache_folder
from sapwood.core.errors import InputError
from sapwood.core.quiet import quiet_transformers
from sapwood.core.redaction import remember
from sapwood.model.hardware import BYTES_PER_GB, Hardware
from sapwood.model.hub import Source
from sapwood.model.loader import PROCESSOR_FILES
from sapwood.model.policy import Policy
from sapwood.model.sampler import default_cache_gb
from sapwood.model.servers.client import ServerAddress
from sapwood.model.servers.commands import COMMANDS, ServerNeeds
from sapwood.model.servers.process import ServerProcess

log = logging.getLogger(__name__)

_WORKING_BYTES = 2e9  # of a server, beside its weights and its cache
_MAX_MEMORY_SHARE = 0.9
_SPARE_BYTES = 1e9  # for the CUDA context of a server, which it does not count
_TRAINING_BYTES = 12  # for each trained weight: its gradient and AdamW's moments
# A server builds a model's image towers even if no request has an image.
_TOWER_FILES = (*PROCESSOR_FILES, "video_preprocessor_config.json")
_SPARE_TOKENS = 8  # which a server keeps back from its context


def check_installed(settings: SamplerSettings) -> None:
    """Refuse, before any model loads, a server that could not be started."""
    python = settings.python or sys.executable
    if not shutil.which(python):
        raise InputError(
            f"sampler.python: there is no program {python}. Name the Python that has the server."
        )
    program = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    if subprocess.run([python, "-c", program, str(settings.server)], capture_output=True).returncode:
        raise InputError(
            f"{python} has no {settings.server}. Install it there, name another Python in sampler.python, "
            "or give a running server's URL in sampler.urls."
        )


@contextlib.contextmanager
def started_server(
    policy: Policy, recipe: Recipe, folder: Path, device: torch.device
) -> Iterator[ServerAddress]:
    """Yield the address of a server that has the policy's weights. `device` is that of the learner."""
    settings = recipe.sampler
    kind = settings.server
    assert kind
    own_gpu = _free_gpu(recipe.cluster.learners) if device.type == "cuda" else None
    shares_a_gpu = device.type == "cuda" and own_gpu is None
    context = recipe.harness.max_context_tokens and recipe.harness.max_context_tokens + _SPARE_TOKENS
    needs = ServerNeeds(
        model=_save_for_the_server(policy, folder / "start"),
        dtype=policy.hardware.dtype_name,
        port=free_port(LOOPBACK),
        key=secrets.token_hex(),
        context_tokens=context if context and context <= policy.context_limit else None,
        lora_rank=policy.lora_rank,
        is_on_cpu=device.type != "cuda",
        memory_share=None if own_gpu else _memory_share(policy, recipe, device),
        sleeps=shares_a_gpu and kind == "vllm",
    )
    remember([needs.key])
    command = COMMANDS[kind](needs)
    python = settings.python or sys.executable
    arguments = [python, *command.arguments, *settings.flags]
    environment = command.environment | _environment_for(python, own_gpu)
    log_file = cache_folder("servers") / f"{kind}-{os.getpid()}-{needs.port}.log"
    log.info("Starting %s. Its log is %s.", kind, log_file)
    with contextlib.closing(ServerProcess(kind, arguments, environment, folder, log_file)) as process:
        process.wait_until_up(needs.port)
        yield ServerAddress(f"http://{LOOPBACK}:{needs.port}", needs.key, process, needs.sleeps)


def _save_for_the_server(policy: Policy, folder: Path) -> Path:
    """The server reads the very weights that we have, whatever revision or adapter they came from."""
    save = policy.save_frozen if policy.settings.has_lora else policy.save_trained
    save(folder, policy.hardware.dtype)
    with quiet_transformers():
        policy.tokenizer.save_pretrained(folder)
    if policy.network.model.config.sub_configs:
        source = Source(policy.settings.name, policy.settings.revision)
        for file in filter(None, map(source.find, _TOWER_FILES)):
            shutil.copyfile(file, folder / file.name)
    return folder


def _environment_for(python: str, own_gpu: str | None) -> dict[str, str]:
    # It compiles kernels with programs of its own virtual environment, which may not be the active one.
    programs = Path(shutil.which(python) or python).absolute().parent
    environment = {"PATH": os.pathsep.join([str(programs), *os.get_exec_path()])}
    environment |= dict.fromkeys(INTERFACE_VARIABLES, LOOPBACK_INTERFACE)
    if own_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = own_gpu
    return environment


def _free_gpu(learners: int) -> str | None:
    """Return the first GPU that no learner has, as `CUDA_VISIBLE_DEVICES` names it."""
    if torch.cuda.device_count() <= learners:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[learners].strip() if visible else str(learners)


def _memory_share(policy: Policy, recipe: Recipe, device: torch.device) -> float:
    hardware = Hardware(device, policy.hardware.dtype)
    weights = policy.network.model.num_parameters() * hardware.dtype.itemsize
    cache = (recipe.rollout.cache_gb or default_cache_gb(hardware)) * BYTES_PER_GB
    wanted = weights + cache + _WORKING_BYTES
    if device.type == "cuda":
        wanted = min(wanted, _left_by_the_learner(policy, device))
        if wanted < weights + _WORKING_BYTES:
            raise InputError(
                "The server does not fit on the GPU beside the learner. "
                "Use LoRA or a second GPU, or leave sampler.server out.",
                "model",
            )
    return min(_MAX_MEMORY_SHARE, wanted / hardware.memory_bytes)


def _left_by_the_learner(policy: Policy, device: torch.device) -> float:
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    yet_to_take = _TRAINING_BYTES * sum(weight.numel() for weight in policy.trained.values())
    return free - yet_to_take - _SPARE_BYTES
