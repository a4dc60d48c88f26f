"""The sandbox in which model-written code runs.

`host` is what an environment calls, `guest` is the first process inside, `backends` builds the command
that isolates it, and `steps` says what to do if that fails.
"""

from sapwood.sandbox.backends import SandboxSettings
from sapwood.sandbox.host import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox", "SandboxSettings"]
