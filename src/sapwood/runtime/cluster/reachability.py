"""Whether a port answers. A host's kernel does that however busy its programs are."""

import asyncio
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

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


def loopback_addresses(text: str) -> Iterator[tuple[str, int]]:
    """Yield the host and the port of each URL in the text that means another machine on each machine."""
    for url in map(urlsplit, _LOOPBACK_URL.findall(text)):
        yield str(url.hostname), url.port or _DEFAULT_PORTS[url.scheme]
