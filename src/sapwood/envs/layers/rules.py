"""Layers that stand between an action and its result. An action that they stop changes nothing."""

import random
from dataclasses import dataclass, replace

from sapwood.chat.calls import LineFormat
from sapwood.config.layers import BlockLayer, ErrorsLayer, ObservationLayer
from sapwood.core.digest import derive_seed
from sapwood.core.env import Action, Step
from sapwood.core.message import Message
from sapwood.envs.layers.base import EnvWrapper


@dataclass
class BlockWrapper(EnvWrapper):
    """Refuses an action that contains a certain text."""

    settings: BlockLayer
    lines: LineFormat  # in which a call reads the same for every model, and any order of its arguments
    turn: int = 0

    async def step(self, action: Action) -> Step:
        self.turn += 1
        texts = [self.lines.write(call) for call in action.calls] or [action.text]
        is_early = self.settings.before_turn is None or self.turn < self.settings.before_turn
        if is_early and any(self.settings.contains in text for text in texts):
            return Step((self.settings.message,) * len(texts), status="invalid")
        return await self.inner.step(action)


@dataclass
class ErrorsWrapper(EnvWrapper):
    """Makes calls fail at random."""

    settings: ErrorsLayer
    number: int  # of the layer, so that two do not fail together

    async def reset(self, seed: int) -> tuple[Message, ...]:
        self._rng = random.Random(derive_seed(seed, "errors", self.number))
        return await self.inner.reset(seed)

    async def step(self, action: Action) -> Step:
        tools = self.settings.tools
        may_fail = not tools or any(call.name in tools for call in action.calls)
        if may_fail and self._rng.random() < self.settings.rate:
            return Step((self.settings.message,) * (len(action.calls) or 1), status="tool_error")
        return await self.inner.step(action)


@dataclass
class ObservationWrapper(EnvWrapper):
    """Replaces a text in observations, or appends one."""

    settings: ObservationLayer

    async def step(self, action: Action) -> Step:
        step = await self.inner.step(action)
        if self.settings.status not in (None, step.status):
            return step
        return replace(step, observation=tuple(map(self._reworded, step.observation)))

    def _reworded(self, text: str) -> str:
        settings = self.settings
        if settings.contains and settings.contains not in text:
            return text
        if settings.contains and settings.replace is not None:
            text = text.replace(settings.contains, settings.replace)
        return " ".join(filter(None, [text, settings.append]))
