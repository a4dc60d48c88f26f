"""Where model-written code runs."""

from sapwood.sandbox.backends import SandboxSettings
from sapwood.sandbox.host import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox", "SandboxSettings"]
