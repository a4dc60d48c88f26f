"""The frozen models that an algorithm consults: a judge, an embedder, and a simulator."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.config.models import ModelSettings
from sapwood.envs.options import open_model
from sapwood.runtime.context import RunContext
from sapwood.runtime.models import local_helper
from sapwood.train.algorithm import Algorithm


@contextlib.contextmanager
def helper_models(algorithms: Sequence[Algorithm], run: RunContext) -> Iterator[None]:
    """Give the algorithms theirs. Stages that name the same one share it."""
    embedder = functools.cache(_embedder)
    models = dict[ModelSettings, ChatModel]()

    def opened(settings: ModelSettings) -> ChatModel:
        if settings not in models:
            models[settings] = open_model("judge", settings, local_helper)
            run.wait(models[settings].prepare())
        return models[settings]

    try:
        for algorithm in algorithms:
            if "embedder" in algorithm.reads:
                algorithm.options["embedder"] = embedder(algorithm.settings.embedder)
            if "simulator" in algorithm.reads:
                is_frozen = algorithm.settings.simulator == "frozen"
                algorithm.options["simulator"] = opened(_starting_model(run)) if is_frozen else None
            if settings := algorithm.stage.recipe.reward.judge:
                algorithm.shaper.judge = opened(settings)
        yield
    finally:
        for model in models.values():
            run.wait(model.close())


def _starting_model(run: RunContext) -> ModelSettings:
    from sapwood.runtime.tiny_cache import starting_model  # loads torch

    return starting_model(run, run.recipe.model)


def _embedder(name: str) -> Any:
    from sapwood.model.embedder import Embedder  # loads torch

    return Embedder(name)
