"""Outside agents' episodes, from their first request until a step takes them."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator

from sapwood.algorithms.method import Method
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode, Failure, Score
from sapwood.harness.trace import Trace
from sapwood.proxy.codec import MessageCodec
from sapwood.proxy.recorder import RequestRecorder
from sapwood.proxy.replies import ReplyStream
from sapwood.proxy.requests import ApiError, ChatRequest
from sapwood.serve.grouper import EpisodeGrouper
from sapwood.serve.open_episode import EpisodeKey, OpenEpisode
from sapwood.serve.patience import Patience
from sapwood.train.buffer import RolloutBatch, RolloutBuffer

log = logging.getLogger(__name__)

REMEMBERED_CLOSED = 100_000  # episodes, so that a late or repeated call is not taken for a new one
REPORT_SECONDS = 60.0
GIVE_UP_SECONDS = 600.0  # on a group that is too small to use, and on a silent episode that is of no use
MAX_POLL_SECONDS = 1.0
POLLS_PER_TIMEOUT = 4


class EpisodeQueue:
    """Takes agents' requests and rewards, and gives the training loop a batch of groups for each step."""

    def __init__(self, recipe: Recipe, codec: MessageCodec, method: Method) -> None:
        self.method = method
        self.step = 0
        self.finished = False
        self.open_connections: Callable[[], Collection[Hashable]] = tuple  # set once the server listens
        self._recipe = recipe
        self._codec = codec
        self._patience = Patience(recipe.serve.patience)
        self._buffer = RolloutBuffer(method.settings.staleness)
        self._grouper = EpisodeGrouper(self._buffer, self._patience)
        self._open: dict[EpisodeKey, OpenEpisode] = {}
        self._closed: OrderedDict[EpisodeKey, Score | Failure] = OrderedDict()
        self._last_by_connection: dict[Hashable, OpenEpisode] = {}
        self._episode_added = asyncio.Event()
        self._warned_of_unscored = False

    @property
    def counts(self) -> dict[str, int]:
        """The sizes that `/v1/status` reports."""
        return {
            "open_episodes": len(self._open),
            "unfilled_groups": len(self._grouper.filling),
            "ready_groups": len(self._buffer),
        }

    def answer(self, key: EpisodeKey, chat: ChatRequest, connection: Hashable) -> ReplyStream:
        """Answer and record a chat request. The first of an episode opens it."""
        open_episode = self._open.get(key) or self._begin(key)
        self._last_by_connection[connection] = open_episode
        open_episode.mark_active(self._patience.now)
        return self._track_stream(open_episode, open_episode.recorder.answer(chat))

    async def close_episode(self, key: EpisodeKey, outcome: Score | Failure) -> None:
        """End an episode with the reward or the error that its agent posted."""
        if self._closed.get(key) == outcome:  # a client's retry
            return
        self._refuse_if_closed(key)
        if isinstance(outcome, Failure) and key not in self._open:
            self._begin(key)  # an error may come before any request, and still takes a place in its group
        open_episode = self._open.get(key)
        if open_episode is None:
            message = "No request has come under this task and episode. Check the URL."
            raise ApiError(404, "unknown_episode", message)
        open_episode.mark_active(self._patience.now)
        self._patience.record_pause(open_episode.longest_pause)
        # It is closed before shaping, which may wait for a judge, so that a client's retry finds it closed.
        episode = self._close(open_episode, outcome)
        with self._in_flight(open_episode):
            episode = await self.method.shaper.shape(episode)
        self._add_to_group(open_episode, episode)

    async def take(self, step: int, version: int) -> RolloutBatch:
        """Wait until enough groups are ready for the step, which starts from the weights of `version`."""
        self.step = step
        settings = self.method.settings
        self._buffer.bound = settings.staleness
        self._buffer.advance(version)
        reported_at = time.monotonic()
        with self._patience.waiting():
            while (batch := self._grouper.take(settings.tasks_per_step, self._connected())) is None:
                await self._wait_for_change()
                self._expire()
                if time.monotonic() > reported_at + REPORT_SECONDS:
                    reported_at = time.monotonic()
                    self._log_progress()
        self.finished = step == self._recipe.steps
        return batch

    async def _wait_for_change(self) -> None:
        """Return when an episode closes, or soon enough to notice that a client has become overdue."""
        serve = self._recipe.serve
        shortest_timeout = min(serve.patience, serve.expire_after or GIVE_UP_SECONDS)
        self._episode_added.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(MAX_POLL_SECONDS, shortest_timeout / POLLS_PER_TIMEOUT)):
                await self._episode_added.wait()

    def _begin(self, key: EpisodeKey) -> OpenEpisode:
        self._refuse_if_closed(key)
        if self.finished:
            message = "Training has finished. /v1 answers with the trained model."
            raise ApiError(410, "training_finished", message)
        if len(self._open) >= self._recipe.serve.max_episodes:
            self._make_room()
        group, episode_id = self._grouper.join(key.task, self.method.settings.group_size, self.step)
        seed = derive_seed(self._recipe.seed, episode_id)
        trace = Trace(seed, self._recipe.rollout.temperature, group_id=group.id)
        now = self._patience.now
        open_episode = OpenEpisode(key, episode_id, group, RequestRecorder(self._codec, trace), active_at=now)
        if not group.playing:  # an agent that plays a group's episodes one by one pauses between them
            open_episode.longest_pause = now - group.active_at
        self._open[key] = open_episode
        group.playing.append(open_episode)
        group.active_at = now
        return open_episode

    async def _track_stream(self, open_episode: OpenEpisode, stream: ReplyStream) -> ReplyStream:
        """Count a request as in flight only while it is sampled, and not while its client fails to read."""
        async with contextlib.aclosing(stream):
            while True:
                with self._in_flight(open_episode):
                    item = await anext(stream, None)
                if item is None:
                    return
                yield item

    @contextlib.contextmanager
    def _in_flight(self, open_episode: OpenEpisode) -> Iterator[None]:
        """Within the block the client waits for the server, which does not count as its silence."""
        open_episode.in_flight += 1
        try:
            yield
        finally:
            open_episode.in_flight -= 1
            open_episode.active_at = self._patience.now

    def _close(self, open_episode: OpenEpisode, outcome: Score | Failure) -> Episode:
        del self._open[open_episode.key]
        self._closed[open_episode.key] = outcome
        if len(self._closed) > REMEMBERED_CLOSED:
            self._closed.popitem(last=False)
        return open_episode.to_episode(outcome)

    def _add_to_group(self, open_episode: OpenEpisode, episode: Episode) -> None:
        if episode.failure and not self._warned_of_unscored:
            self._warned_of_unscored = True
            log.warning("An episode is unscored: %s. Others are only counted.", episode.failure.summary)
        open_episode.group.playing.remove(open_episode)
        self._grouper.add(open_episode.group, episode)
        self._episode_added.set()

    def _refuse_if_closed(self, key: EpisodeKey) -> None:
        outcome = self._closed.get(key)
        if outcome is None:
            return
        state = f"is closed: {outcome.summary}" if isinstance(outcome, Failure) else "has had its reward"
        message = f"This episode {state}. Give each episode a new name, such as a UUID."
        raise ApiError(410, "episode_closed", message)

    def _connected(self) -> set[OpenEpisode]:
        """The episodes that were the last to use a connection which is still open."""
        for connection in self._last_by_connection.keys() - set(self.open_connections()):
            del self._last_by_connection[connection]
        return set(self._last_by_connection.values())

    def _make_room(self) -> None:
        """Abandon the episode that has been silent for longest, or refuse the new one."""
        idlest = min(
            self._open.values(), key=lambda episode: (episode.in_flight, episode.recorder.idle_since)
        )
        if not idlest.is_idle_for(GIVE_UP_SECONDS):
            message = f"{self._recipe.serve.max_episodes} episodes await a reward (serve.max_episodes)."
            raise ApiError(429, "too_many_episodes", message)
        self._abandon(idlest, "it was silent, and its room was needed (serve.max_episodes)")

    def _expire(self) -> None:
        """Close the episodes and the groups that have been silent for too long."""
        seconds = self._recipe.serve.expire_after
        if seconds:
            for open_episode in self._idle_for(seconds):
                self._abandon(open_episode, f"it was abandoned for {seconds:g} s (serve.expire_after)")
        for open_episode in self._idle_for(GIVE_UP_SECONDS):
            if self._is_stale(open_episode):  # it could no longer be trained, so it only takes memory
                self._abandon(open_episode, "it was abandoned for more than algorithm.staleness steps")
        self._grouper.expire(seconds or GIVE_UP_SECONDS)

    def _idle_for(self, seconds: float) -> list[OpenEpisode]:
        return [episode for episode in self._open.values() if episode.is_idle_for(seconds)]

    def _is_stale(self, open_episode: OpenEpisode) -> bool:
        turns = open_episode.recorder.trace.turns
        return bool(turns) and self._buffer.age(turns[0].policy_version) > self._buffer.bound

    def _abandon(self, open_episode: OpenEpisode, reason: str) -> None:
        episode = self._close(open_episode, Failure("harness", reason))
        self._add_to_group(open_episode, episode)

    def _log_progress(self) -> None:
        settings = self.method.settings
        if self._open or self._grouper.filling:
            log.info(
                "Step %d has %d of its %d groups, each of %d episodes of one task. "
                "%d episodes await a reward.",
                self.step,
                len(self._buffer),
                settings.tasks_per_step,
                settings.group_size,
                len(self._open),
            )
