"""Recognises exceptions which say that a service or the machine failed, whatever the model wrote."""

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
    """Whether the error is of a kind that leaves an episode unscored."""
    if type(error).__name__ == "HTTPError":  # urllib's is a URLError, but the server did answer
        return False
    return not _OUTAGES.isdisjoint(class_names(error))


def class_names(error: BaseException) -> tuple[str, ...]:
    """The names of the error's class and of its bases, the most specific first."""
    return tuple(base.__name__ for base in type(error).__mro__)
