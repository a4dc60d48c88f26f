"""A user's reward functions, called as the framework that they were written for calls them.

`functions` loads them, and `signatures` tells their calling convention. `inputs` builds their arguments, and
`results` checks what they return. `grader` scores a batch of replies with them. Before its first batch,
`calibration` tries them on the answers that `references` writes, and `stats` keeps what that shows, so that
`success` can tell which of them measures correctness.
"""

from sapwood.envs.rewards.functions import Rewards
from sapwood.envs.rewards.inputs import Reply

__all__ = ["Reply", "Rewards"]
