"""Whether a port answers. A host's kernel does that however busy its programs are."""

import asyncio
import re
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from sapwood.core.deadlines import restart_deadline

CONNECT_SECONDS = 1.0
_LOOPBACK_URL = re.compile(r"\b(?:https?|wss?)://(?:localhost|127\.\d+\.\d+\.\d+|\[::1\])(?::\d+)?(?![\w.-])")
_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


async def answers(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(host, port)
    except OSError:  # which a timeout is too
        return False
    writer.close()
    return True


class OutageWatch:
    """Probes the hosts of slow calls. The calls to a host share a probe, as there may be a thousand."""

    def __init__(self) -> None:
        self._probes: dict[tuple[str, int], asyncio.Task[bool]] = {}
        self._next_due: dict[tuple[str, int], float] = {}

    async def excuse(self, node: tuple[str, int]) -> None:
        """Keep a call from timing out while its host is cut off. Ray takes a minute to give a node up."""
        while True:
            await asyncio.sleep(CONNECT_SECONDS)
            if not await asyncio.shield(self._probe_of(node)):
                restart_deadline()

    def _probe_of(self, node: tuple[str, int]) -> asyncio.Task[bool]:
        if time.monotonic() >= self._next_due.get(node, 0):
            self._probes[node] = asyncio.create_task(answers(*node))
            self._next_due[node] = time.monotonic() + CONNECT_SECONDS
        return self._probes[node]


def loopback_addresses(text: str) -> Iterator[tuple[str, int]]:
    """Yield the host and the port of each URL in the text that means another machine on each machine."""
    for url in map(urlsplit, _LOOPBACK_URL.findall(text)):
        yield str(url.hostname), url.port or _DEFAULT_PORTS[url.scheme]
