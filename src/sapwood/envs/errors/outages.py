"""Exceptions that say that a service or the machine failed, whatever the model wrote."""

# They go by name, as urllib, requests, httpx, aiohttp and openai each have their own.
_OUTAGES = {
    "SapwoodError",
    "MemoryError",
    "TimeoutError",
    "Timeout",
    "ConnectionError",
    "URLError",
    "TransportError",
    "ClientConnectionError",
    "APIConnectionError",
}


def is_outage(error: BaseException) -> bool:
    if type(error).__name__ == "HTTPError":  # urllib's is a URLError, but the server did answer
        return False
    return any(kind.__name__ in _OUTAGES for kind in type(error).__mro__)
