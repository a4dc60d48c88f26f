"""The expected answers that go into a log, where the doctor compares them with the replies."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from sapwood.core.env import Env
from sapwood.core.episode import Episode
from sapwood.core.task import Task
from sapwood.runtime.context import RunContext


def with_answers(run: RunContext, episodes: Sequence[Episode]) -> list[Episode]:
    """Add its task's expected answer to each episode that played a whole task."""
    envs = {env.label: env.tasks.env for env in run.all_envs}

    def add_answer(episode: Episode) -> Episode:
        if episode.kind != "play" or not episode.has_original_task:
            return episode
        key = (episode.env, episode.task.id)
        if key not in run.answers:
            run.answers[key] = _expected_answer(envs.get(episode.env), episode.task)
        return replace(episode, expected=run.answers[key])

    return list(map(add_answer, episodes))


def _expected_answer(env: Env | None, task: Task) -> str | None:
    if env is None:  # a served episode may be of none of the run's environments
        return None
    with contextlib.suppress(Exception):  # a fault in the user's `expected` must not cost the episode
        answer = env.expected(task)
        if answer is not None:
            return str(answer)
    return None
