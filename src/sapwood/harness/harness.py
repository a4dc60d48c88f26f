"""What stands between model and environment: the prompt, the tool format, the limits, and the parts."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.calls import BadCall, LineFormat, as_reply
from sapwood.chat.reasoning import without_reasoning
from sapwood.config.harness import HarnessSettings
from sapwood.core.digest import digest
from sapwood.core.env import Action
from sapwood.core.episode import Ending, Failure, Score, Turn
from sapwood.core.image import Image
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.core.user_code import describe_error
from sapwood.envs.layers.advice import with_note
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.rewards import Reply
from sapwood.envs.scripted import Exchange, ScriptedEpisode
from sapwood.harness.attempt import Attempt
from sapwood.harness.client import ModelClient
from sapwood.harness.history import ForkPoint
from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls
from sapwood.harness.parts.formatter import Formatter, Scene, task_line
from sapwood.harness.parts.guards import Guards, GuardStop, irreversible_tools
from sapwood.harness.parts.lats import lats
from sapwood.harness.parts.memory import in_window
from sapwood.harness.parts.notes import recalled
from sapwood.harness.parts.rater import Rater
from sapwood.harness.parts.rehearsal import RESULT_TOKENS, TEMPERATURE, rehearsed
from sapwood.harness.parts.search import Open, Searcher, in_turn
from sapwood.harness.prompt import Prompt
from sapwood.harness.simulation import Simulator
from sapwood.harness.token_client import TokenClient
from sapwood.harness.trace import Trace

# A score, a reply that has yet to get one, or the error that the verifier raised on the episode.
Verdict = Score | Reply | Failure


@dataclass(frozen=True)
class Harness:
    settings: HarnessSettings
    prompt: Prompt
    client: ModelClient

    async def run(self, open_env: Open, trace: Trace) -> tuple[Ending, Verdict | None]:
        """An episode. It has no verdict if the model never got to reply."""
        if self.settings.search:
            searcher = Searcher(self, open_env, trace)
            return await searcher.run(lats if self.settings.search == "lats" else in_turn)
        async with open_env() as env:
            ending = await self.play(env, trace)
            if not trace.turns:
                return ending, None
            return ending, trace.score or await _verdict(env, trace)

    async def play(self, env: EpisodeEnv, trace: Trace) -> Ending:
        """One attempt."""
        try:
            if fork := trace.fork:
                assert isinstance(fork.point, ForkPoint)
                trace.turns += fork.turns[: fork.branch.turn]
                attempt = await Attempt.resume(self, env, trace, fork.point)
            else:
                attempt = await Attempt.begin(self, env, trace)
        except GuardStop:
            return "guard"
        return await attempt.play_out(trace.temperature)

    def for_task(self, task: Task) -> "Harness":
        """With only the tools that the task shows."""
        try:
            names = self.prompt.env.shown_tools(task)
        except Exception as error:
            raise Outage("tasks", f"shown_tools raised {describe_error(error)}") from error
        if names is None:
            return self
        if (key := frozenset(names)) not in self._by_tools:
            prompt = self.prompt.showing(key)
            self._by_tools[key] = replace(
                self, prompt=prompt, client=self.client.with_tools(prompt.call_format)
            )
        return self._by_tools[key]

    @property
    def digest(self) -> str:
        shown = [(message.speaker, message.text) for message in self.first_messages(())]
        settings = self.settings.model_dump(exclude_defaults=True)
        return digest(settings, self.client.source, shown, self.prompt.schemas)

    def first_messages(
        self, opening: Sequence[Message], scene: Scene | None = None, note: str = ""
    ) -> tuple[Message, ...]:
        """The instructions, the worked examples, and the episode's own opening with the notes that fit it."""
        shown = with_note(self._opened(opening, scene), note)
        shown = with_note(shown, recalled(self.settings.notes, opening, self.settings.notes_shown))
        system = self.prompt.system_text(opening)
        return (*[Message.of("system", system)] * bool(system), *self._examples, *shown)

    def observation_messages(
        self, action: Action | BadCall, results: Sequence[str], images: Sequence[Image] = ()
    ) -> tuple[Message, ...]:
        called = action.kind != "no_call" if isinstance(action, BadCall) else bool(action.calls)
        return self._as_messages(results, images, called=called)

    def exchange_messages(self, exchange: Exchange) -> list[Message]:
        """The move, and then its results."""
        results = self._as_messages(
            exchange.results, exchange.images, called=not isinstance(exchange.move, str)
        )
        return [Message.of("assistant", as_reply(exchange.move, self.prompt.call_format)), *results]

    def demonstration_turns(self, played: ScriptedEpisode) -> tuple[Turn, ...]:
        """Its turns, as if the model had played them. What takes an aside is left out, or cut to a window."""
        settings, client = self.settings, self.token_client
        opening = in_window(played.opening, settings, client) if settings.memory else played.opening
        first = self.first_messages(opening)
        told = self._retold(played, opening)
        if settings.context != "full":
            windows = (told[max(0, at - settings.window) : at] for at in range(len(told)))
            contexts = ([*first, *itertools.chain(*window)] for window in windows)
            lessons = (
                client.tokenize_demonstration([*c, own[0]], {len(c)})
                for c, own in zip(contexts, told, strict=True)
            )
            return tuple(itertools.chain(*lessons))
        rest = list(itertools.chain(*told))
        taught = {at for at, message in enumerate(rest, len(first)) if message.speaker == "assistant"}
        return client.tokenize_demonstration([*first, *rest], taught)

    def parse_reply(self, reply: str, opening: str = "", ids: tuple[int, ...] = ()) -> Action | BadCall:
        text = without_reasoning(reply, opening)
        parsed = self.prompt.call_format.parse(text) if self.prompt.call_format else ()
        if isinstance(parsed, BadCall):
            return parsed
        return Action(text, parsed, token_ids=ids, with_reasoning=reply)

    async def rehearse(self, task: Task, opening: Sequence[Message], seed: int) -> str:
        """All that the simulator knows of the environment is the worked examples."""
        freely = replace(self, settings=self.settings.left_alone())
        simulator = Simulator(
            self.client, self.prompt.tools, self.prompt.examples, RESULT_TOKENS, TEMPERATURE
        )
        return await rehearsed(freely.play, simulator, task, opening, seed, self.settings.rehearsals)

    @property
    def token_client(self) -> TokenClient:
        assert isinstance(self.client, TokenClient), "only a local model is trained"
        return self.client

    @property
    def irreversible_tools(self) -> list[str]:
        return irreversible_tools(self.settings, self.prompt.env.tools)

    @functools.cached_property
    def asides(self) -> AuxiliaryCalls:
        return AuxiliaryCalls(self.settings, self.client.with_tools(None))

    @functools.cached_property
    def rater(self) -> Rater:
        return Rater(self.asides)

    @functools.cached_property
    def formatter(self) -> Formatter:
        return Formatter(self.settings)

    @functools.cached_property
    def guards(self) -> Guards:
        return Guards(self.settings, self.prompt.env.tools)

    @functools.cached_property
    def _by_tools(self) -> dict[frozenset[str], "Harness"]:
        return {}

    @functools.cached_property
    def _examples(self) -> list[Message]:
        return [
            message
            for played in self.prompt.examples
            for messages in (self._opened(played.opening), *self._retold(played, played.opening))
            for message in messages
        ]

    def _opened(self, opening: Sequence[Message], scene: Scene | None = None) -> tuple[Message, ...]:
        """What a layer put before its last reply is in this harness's words already."""
        spoken = [message for message in opening if message.speaker != "system"]
        has_replies = any(message.speaker == "assistant" for message in spoken)
        edited = [
            m.with_text(self.formatter.edited(m.text)) if m.speaker == "user" and not has_replies else m
            for m in spoken
        ]
        return self.formatter.framed(edited, scene or Scene(task_line(opening)))

    def _retold(self, played: ScriptedEpisode, opening: Sequence[Message]) -> list[list[Message]]:
        """Each move with its results, and the last without."""
        history = [as_reply(exchange.move, LineFormat(self.prompt.tools)) for exchange in played.exchanges]
        told = []
        for count, exchange in enumerate(played.exchanges, 1):
            reply, *results = self.exchange_messages(exchange)
            scene = Scene(task_line(opening), history[:count])
            told.append([reply, *(self.formatter.framed(results, scene) if count < len(history) else ())])
        return told

    def _as_messages(
        self, results: Sequence[str], images: Sequence[Image], *, called: bool
    ) -> tuple[Message, ...]:
        most = self.settings.max_observation_tokens
        texts = [self.client.shorten(self.formatter.edited(text), most) for text in results]
        if called and self.prompt.schemas:
            shown = [Message.of("user", "", images)] * bool(images)  # few models take them from a tool
            return (*(Message.of("tool", text) for text in texts), *shown)
        return (Message.of("user", "\n".join(texts), images),)  # some templates make speakers alternate


async def _verdict(env: EpisodeEnv, trace: Trace) -> Verdict:
    try:
        verdict = await env.finish()
    except Outage as outage:
        if outage.failure.is_of_reply:
            return outage.failure
        raise
    if isinstance(verdict, Reply):
        return replace(verdict, endpoint_tokens=trace.turns[-1].endpoint_tokens)
    return verdict
