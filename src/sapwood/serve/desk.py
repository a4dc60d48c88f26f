"""Outside agents' episodes, from their first request to their reward."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator

from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode, Failure
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import Interpreter
from sapwood.proxy.recorder import Dialogue
from sapwood.proxy.requests import ApiError, ChatRequest
from sapwood.proxy.routes import Answering
from sapwood.serve.grouping import Grouping
from sapwood.serve.patience import Patience
from sapwood.serve.visits import Key, Outcome, Visit
from sapwood.train.algorithm import Algorithm
from sapwood.train.buffer import RolloutBatch, RolloutBuffer

log = logging.getLogger(__name__)

REMEMBERED = 100_000  # closed episodes, so that a late or repeated call is not taken for a new one
REPORT_SECONDS = 60.0
GIVE_UP_SECONDS = 600.0  # on a group that is too small to use, and on a silent episode that is of no use


class Desk:
    def __init__(self, recipe: Recipe, interpreter: Interpreter, algorithm: Algorithm) -> None:
        self._recipe, self._interpreter, self.algorithm = recipe, interpreter, algorithm
        self._patience = Patience(recipe.serve.patience)
        self._groups = Grouping(RolloutBuffer(algorithm.settings.staleness), self._patience)
        self._open: dict[Key, Visit] = {}
        self._closed: OrderedDict[Key, Outcome] = OrderedDict()
        self._last_on: dict[Hashable, Visit] = {}  # by connection
        self._changed = asyncio.Event()
        self._warned: set[str] = set()
        self.open_connections: Callable[[], Collection[Hashable]] = tuple
        self.step, self.finished = 0, False

    @property
    def counts(self) -> dict[str, int]:
        return {
            "open_episodes": len(self._open),
            "unfilled_groups": len(self._groups.filling),
            "ready_groups": len(self._groups.backlog),
        }

    def answer(self, key: Key, chat: ChatRequest, connection: Hashable) -> Answering:
        visit = self._open.get(key) or self._begin(key)
        self._last_on[connection] = visit
        visit.hear(self._patience.now)
        return self._attended(visit, visit.dialogue.answer(chat))

    async def close(self, key: Key, outcome: Outcome) -> None:
        if self._closed.get(key) == outcome:  # a client's retry
            return
        self._refuse_if_closed(key)
        if isinstance(outcome, Failure) and key not in self._open:
            self._begin(key)  # it may come before any request, and still takes its seat
        if (visit := self._open.get(key)) is None:
            raise ApiError(
                404, "unknown_episode", "No request has come under this task and episode. Check the URL."
            )
        visit.hear(self._patience.now)
        self._patience.learn(visit.longest_pause)
        episode = self._shut(visit, outcome)
        with self._serving(visit):
            episode = await self.algorithm.shaper.shape(episode)
        self._file(visit, episode)

    async def take(self, step: int, version: int) -> RolloutBatch:
        self.step, settings, serve = step, self.algorithm.settings, self._recipe.serve
        self._groups.backlog.bound = settings.staleness
        self._groups.backlog.advance(version)
        look_every = min(4.0, serve.patience, serve.expire_after or GIVE_UP_SECONDS) / 4
        reported = time.monotonic()
        with self._patience.waiting():
            while (haul := self._groups.take(settings.tasks_per_step, self._connected())) is None:
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(look_every):
                        await self._changed.wait()
                self._expire()
                if time.monotonic() > reported + REPORT_SECONDS:
                    reported = time.monotonic()
                    self._report()
        self.finished = step == self._recipe.steps
        return haul

    def warn_once(self, message: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def _begin(self, key: Key) -> Visit:
        self._refuse_if_closed(key)
        if self.finished:
            raise ApiError(
                410, "training_finished", "Training has finished. /v1 answers with the trained model."
            )
        if len(self._open) >= self._recipe.serve.max_episodes:
            self._make_room()
        group, name = self._groups.seat(key[0], self.algorithm.settings.group_size, self.step)
        trace = Trace(
            derive_seed(self._recipe.seed, name), self._recipe.rollout.temperature, group_id=group.id
        )
        now = self._patience.now
        visit = self._open[key] = Visit(key, name, group, Dialogue(self._interpreter, trace), now)
        if not group.playing:  # an agent that plays a group's episodes one by one pauses between them
            visit.longest_pause = now - group.active_at
        group.playing.append(visit)
        group.active_at = now
        return visit

    async def _attended(self, visit: Visit, answering: Answering) -> Answering:
        """While a stream waits for its client to read, it is the client that is silent."""
        async with contextlib.aclosing(answering):
            while True:
                with self._serving(visit):
                    item = await anext(answering, None)
                if item is None:
                    return
                yield item

    @contextlib.contextmanager
    def _serving(self, visit: Visit) -> Iterator[None]:
        visit.being_served += 1
        try:
            yield
        finally:
            visit.being_served -= 1
            visit.heard_at = self._patience.now

    def _shut(self, visit: Visit, outcome: Outcome) -> Episode:
        del self._open[visit.key]
        self._closed[visit.key] = outcome
        if len(self._closed) > REMEMBERED:
            self._closed.popitem(last=False)
        return visit.episode(outcome)

    def _file(self, visit: Visit, episode: Episode) -> None:
        if episode.failure:
            self.warn_once(
                f"An episode is unscored: {episode.failure.summary}. Others are only counted.", "unscored"
            )
        visit.group.playing.remove(visit)
        self._groups.add(visit.group, episode)
        self._changed.set()

    def _refuse_if_closed(self, key: Key) -> None:
        if (outcome := self._closed.get(key)) is not None:
            how = f"is closed: {outcome.summary}" if isinstance(outcome, Failure) else "has had its reward"
            raise ApiError(
                410, "episode_closed", f"This episode {how}. Give each episode a new name, such as a UUID."
            )

    def _connected(self) -> set[Visit]:
        """Those that were the last to use a connection which is still open."""
        still_open = set(self.open_connections())
        self._last_on = {one: visit for one, visit in self._last_on.items() if one in still_open}
        return set(self._last_on.values())

    def _make_room(self) -> None:
        visit = min(self._open.values(), key=lambda one: (one.being_served, one.dialogue.idle_since))
        if not visit.is_idle_for(GIVE_UP_SECONDS):
            most = self._recipe.serve.max_episodes
            raise ApiError(429, "too_many_episodes", f"{most} episodes await a reward (serve.max_episodes).")
        self._abandon(visit, "it was silent, and its room was needed (serve.max_episodes)")

    def _expire(self) -> None:
        if seconds := self._recipe.serve.expire_after:
            for visit in [one for one in self._open.values() if one.is_idle_for(seconds)]:
                self._abandon(visit, f"it was abandoned for {seconds:g} s (serve.expire_after)")
        for visit in [one for one in self._open.values() if one.is_idle_for(GIVE_UP_SECONDS)]:
            if self._is_stale(visit):  # it could no longer be trained, so it only takes memory
                self._abandon(visit, "it was abandoned for more than algorithm.staleness steps")
        self._groups.give_up(seconds or GIVE_UP_SECONDS)

    def _is_stale(self, visit: Visit) -> bool:
        backlog, turns = self._groups.backlog, visit.dialogue.trace.turns
        return any(backlog.age(turn.policy_version) > backlog.bound for turn in turns[:1])

    def _abandon(self, visit: Visit, reason: str) -> None:
        self._file(visit, self._shut(visit, Failure("harness", reason)))

    def _report(self) -> None:
        settings = self.algorithm.settings
        if self._open or self._groups.filling:
            log.info(
                "Step %d has %d of its %d groups, each of %d episodes of one task. "
                "%d episodes await a reward.",
                self.step,
                len(self._groups.backlog),
                settings.tasks_per_step,
                settings.group_size,
                len(self._open),
            )
