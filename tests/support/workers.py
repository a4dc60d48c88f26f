"""Playing an environment under the default isolation, which is a worker process."""

from sapwood.config.settings import RolloutSettings
from tests.support import chat

ISOLATED = chat.ENVS.with_name("isolated.py")


def play(name, replies=("echo", "done"), count=4, file=ISOLATED, **overrides):
    default = RolloutSettings().isolation
    return chat.play(
        "", replies, count=count, env__name=f"{file}:{name}", rollout__isolation=default, **overrides
    )
