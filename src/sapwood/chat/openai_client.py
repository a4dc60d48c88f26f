"""OpenAI's client for any server, without what it would take from the environment for OpenAI's own."""

import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from sapwood.core.addresses import is_loopback

if TYPE_CHECKING:
    import openai

OPENAI_HOST = "api.openai.com"


def openai_client(url: str, key: str | None, **options: Any) -> "openai.AsyncOpenAI":
    import openai  # slow to import, and most runs do without
    from openai._types import Omit  # which the oldest version that we allow does not export

    address = urlsplit(url)
    key = key or "none"
    headers: dict[str, Any] = {}
    if address.hostname != OPENAI_HOST:
        headers = dict.fromkeys(_headers_from_the_environment(), Omit())
    headers["Authorization"] = f"Bearer {key}"
    if address.scheme == "http" and is_loopback(address.hostname or "") and "http_client" not in options:
        options["http_client"] = openai.DefaultAsyncHttpxClient(trust_env=False)  # or a proxy would get these
    return openai.AsyncOpenAI(base_url=url, api_key=key, default_headers=headers, **options)


def _headers_from_the_environment() -> list[str]:
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    return ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in lines)]
