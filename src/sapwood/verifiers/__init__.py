"""Ways to score an episode, for an environment's `verify`. One that cannot decide raises; none guesses 0."""

from sapwood.verifiers.answers import exact, math, numeric
from sapwood.verifiers.execution import execution
from sapwood.verifiers.judge import judge
from sapwood.verifiers.state import state

__all__ = ["exact", "execution", "judge", "math", "numeric", "state"]
