"""Holds each of a run's models from the Hub to one commit, in every process and across resumes."""

import re

from sapwood.config.base import replace_keys
from sapwood.config.models import ModelSettings

Commits = dict[str, str]  # by a model's `name@revision`, as the recipe gives them

_COMMIT = re.compile(r"[0-9a-f]{40}")


def at_its_commit(settings: ModelSettings, commits: Commits) -> ModelSettings:
    """Return the settings with a commit as their revision. One that is new to `commits` is added there."""
    from sapwood.model.hub import Source  # slow to import

    commit = commit_of(settings, commits)
    if commit is None and (commit := Source(settings.name, settings.revision).commit()):
        commits[_key(settings)] = commit
    return replace_keys(settings, {"revision": commit or settings.revision})


def commit_of(settings: ModelSettings, commits: Commits) -> str | None:
    names_a_commit = _COMMIT.fullmatch(settings.revision or "")
    return settings.revision if names_a_commit else commits.get(_key(settings))


def _key(settings: ModelSettings) -> str:
    return f"{settings.name}@{settings.revision or 'main'}"
