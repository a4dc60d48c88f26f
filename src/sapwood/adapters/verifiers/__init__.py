"""The environments of Prime Intellect's package `verifiers`."""

from sapwood.adapters.verifiers.env import Verifiers

__all__ = ["Verifiers"]
