"""Connects to the inference servers, and proves that they follow the learner's weights."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from sapwood.chat.endpoint import read_api_key
from sapwood.config.settings import Recipe
from sapwood.core.background import BackgroundLoop
from sapwood.core.errors import InputError, RunError
from sapwood.model.policy import Policy
from sapwood.model.servers.agreement import AgreementCheck
from sapwood.model.servers.client import ServerAddress
from sapwood.model.servers.engine import ServerEngine
from sapwood.model.servers.launch import started_server

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_servers(
    policy: Policy, recipe: Recipe, loop: BackgroundLoop, device: torch.device
) -> Iterator[ServerEngine]:
    """Yield an engine on the recipe's servers. Raises `InputError` if one is down, or fails the checks.

    `device` is that of the learner, as `policy` may be a copy in main memory.
    """
    settings = recipe.sampler
    if policy.network.vision:
        raise InputError("Inference servers are sent tokens alone, and no images. Leave sampler.server out.")
    if settings.folder and not Path(settings.folder).is_dir():
        raise InputError(f"sampler.folder: there is no folder {settings.folder}. Make it.")
    with contextlib.ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="sapwood-weights-", dir=settings.folder))
        )
        addresses = [ServerAddress(url, read_api_key(settings.key_env, url)) for url in settings.urls]
        if not addresses:
            addresses = [stack.enter_context(started_server(policy, recipe, folder, device))]
        elif settings.folder:
            folder.chmod(0o755)  # the servers may run as another user
        engine = ServerEngine(policy, settings, addresses, folder, policy.hardware.dtype, loop)
        stack.callback(lambda: loop.submit(engine.close()).result())

        _connect(engine, loop)
        agreement = AgreementCheck(engine, policy, recipe, loop)
        try:
            if settings.urls and policy.merged_adapters and policy.settings.has_lora:
                engine.publish_frozen()  # such servers have the base alone
            agreement.check_start()
        except RunError as error:  # nothing has been trained yet, so the fault is in the set-up
            raise InputError(str(error), "model") from None
        log.info("The servers agree with the learner, before and after a change of weights.")
        engine.on_step = agreement.check_step
        yield engine


def _connect(engine: ServerEngine, loop: BackgroundLoop) -> None:
    try:
        loop.submit(engine.connect()).result()
    except RunError as error:
        raise InputError(f"{error} Is it up, and does sampler.key_env name its key?", "model") from None
