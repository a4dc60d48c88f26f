import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from sapwood.config.placement import ClusterSettings
from sapwood.core.errors import InputError
from sapwood.core.extras import optional
from sapwood.core.termination import keeping_sigterm

REACH_SECONDS = 5.0


@contextlib.contextmanager
def connected(settings: ClusterSettings) -> Iterator[None]:
    """To the cluster at `address`, to a Ray that the program has already, or else to a new one."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not settings.address:  # which, despite its name, keeps a Ray on loopback on any system
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = optional("ray", "ray")
    if ray.is_initialized():
        yield
        return
    if settings.address:
        _reach(settings.address)
    store = {"object_store_memory": int(settings.object_store_gb * 1e9)} if settings.object_store_gb else {}
    place = {"address": settings.address} if settings.address else {"address": "local", **store}
    try:
        with keeping_sigterm():
            ray.init(**place, include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"Ray did not start: {error!s:.300}. Check [cluster].") from None
    try:
        yield
    finally:
        ray.shutdown()


def _reach(address: str) -> None:
    """Ray itself would try for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not (parts.hostname and parts.port):
            raise ValueError("it is no HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), REACH_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"cluster.address: cannot reach {address}: {error}. On a node of the cluster, give the head's "
            "HOST:PORT, or auto."
        ) from None
