"""The frozen models that an algorithm consults: a judge, and an embedder."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from sapwood.envs.options import open_model
from sapwood.train.algorithm import Algorithm
from sapwood.train.venue import Venue, local_helper


@contextlib.contextmanager
def helper_models(algorithms: Sequence[Algorithm], venue: Venue) -> Iterator[None]:
    """Give the algorithms their judges and embedders. Stages that name the same one share it."""
    embedder, judges = functools.cache(_embedder), {}
    try:
        for algorithm in algorithms:
            if "embedder" in algorithm.reads:
                algorithm.options["embedder"] = embedder(algorithm.settings.embedder)
            if settings := algorithm.stage.recipe.reward.judge:
                if settings not in judges:
                    judges[settings] = open_model("judge", settings, local_helper)
                    venue.wait(judges[settings].prepare())
                algorithm.shaper.judge = judges[settings]
        yield
    finally:
        for judge in judges.values():
            venue.wait(judge.close())


def _embedder(name: str) -> Any:
    from sapwood.model.embedder import Embedder  # loads torch

    return Embedder(name)
