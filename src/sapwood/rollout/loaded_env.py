"""One environment of a run, ready for any model."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.envs.teams import Team
from sapwood.proxy.function import HarnessFunction


@dataclass(frozen=True)
class LoadedEnv:
    """An environment with its tasks, and the pool in which its episodes run."""

    label: str  # empty for a run's only environment
    tasks: TaskSet
    pool: EnvPool
    function: HarnessFunction | None = None  # the user's `harness.function`
    examples: Sequence[ScriptedEpisode] = ()  # few-shot examples for the prompt
    role: str = ""  # if set, this is a team as that role sees it

    @property
    def team(self) -> Team | None:
        return self.tasks.env if isinstance(self.tasks.env, Team) else None

    @property
    def weight(self) -> float:
        """Its weight in a mix of environments."""
        return self.tasks.source.settings.weight
