"""One try at a task, in one instance of its environment, action by action."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sapwood.chat.calls import BadCall, LineFormat, as_reply
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.env import Action, Move, Step
from sapwood.core.episode import Ending, Turn
from sapwood.core.message import Message
from sapwood.envs.errors.tool_errors import ToolBugStep
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.teams import append_ask
from sapwood.harness.history import ForkPoint, History, Transition
from sapwood.harness.parts.formatter import Scene, task_line
from sapwood.harness.parts.guards import GuardRefusal, GuardStop
from sapwood.harness.parts.memory import remembered
from sapwood.harness.parts.repeats import ALREADY_TRIED, spent
from sapwood.harness.trace import Trace

if TYPE_CHECKING:
    from sapwood.harness.harness import Harness

_DEFINE_SNAPSHOTS = "to fork this environment, define snapshot() and restore()"


class Attempt:
    """Make one with `begin` or `resume`. Each of its calls to the model becomes a turn of `trace`."""

    def __init__(self, harness: "Harness", env: EpisodeEnv, trace: Trace, place: ForkPoint) -> None:
        self._harness, self._settings, self._env, self._trace = harness, harness.settings, env, trace
        self.course = place.course
        self._conversation = place.conversation.copy()
        self._heard = place.heard
        trace.last_observation = tuple(self.course.context(self._settings)[1])

    @classmethod
    async def begin(
        cls, harness: "Harness", env: EpisodeEnv, trace: Trace, reflections: Sequence[str] = ()
    ) -> "Attempt":
        """Raises `GuardStop` for a guard."""
        settings, given = harness.settings, await env.reset(trace.seed)
        opening = [await harness.guards.admitted(message) for message in given]
        if settings.memory:
            opening = await remembered(opening, harness.asides, trace)
        scene = Scene(task_line(opening), (), await _listed(harness, env))
        rehearsal = await harness.rehearse(env.task, opening, trace.seed) if settings.rehearsals else ""
        head = harness.first_messages(opening, scene, rehearsal)
        course = History(trace.seed, given, scene.task, head, reflections=tuple(reflections))
        if settings.plan_tokens:
            request = "\n".join([harness.prompt.system_text(opening), course.story(), *reflections])
            course = replace(
                course, plan=await harness.asides.say("plan", request, trace, settings.plan_tokens)
            )
        return cls(harness, env, trace, ForkPoint(course, harness.client.new_conversation(), (), None))

    @classmethod
    async def resume(cls, harness: "Harness", env: EpisodeEnv, trace: Trace, place: ForkPoint) -> "Attempt":
        """The tokens come back as they were, so the sampler finds them in its cache."""
        opening = await env.reset(place.seed)
        if place.snapshot is not None:
            await env.call("restore", _own_copy(place.snapshot))
        else:
            await _replay(place.course, opening, env, set(harness.irreversible_tools))
        return cls(harness, env, trace, place)

    async def place(self) -> ForkPoint:
        snapshot = _own_copy(await self._env.call("snapshot"))
        return ForkPoint(self.course, self._conversation.copy(), self._heard, snapshot)

    async def play_out(self, temperature: float) -> Ending:
        while not (ending := await self.act(temperature)):
            pass
        return ending

    async def act(self, temperature: float, unlike: Collection[str] = ()) -> Ending | None:
        """None if the attempt goes on. Among allowed actions, those `unlike` are the last resort."""
        return await self.follow(await self.speak(temperature, unlike))

    async def speak(self, temperature: float, unlike: Collection[str] = ()) -> Turn | None:
        """The first half of `act`, which changes nothing in the environment. None if the context is full."""
        trace = self._trace
        await self._summarise()
        if trace.fork_points is not None:
            trace.fork_points[len(trace.turns)] = await self.place()
        return await self._reply(temperature, spent(self.course, self._settings.repeats), unlike)

    async def follow(self, turn: Turn | None) -> Ending | None:
        settings, trace = self._settings, self._trace
        if turn is None:
            return "context_limit"
        trace.turns.append(turn)
        trace.last_observation = ()
        try:
            step = await self._carry_out(turn, spent(self.course, settings.repeats))
        except GuardStop:
            return "guard"
        last = self.course.moves[-1]
        if turn.finish_reason == "length" and (step.done or isinstance(last.sent, BadCall)):
            return "context_limit" if self._conversation.out_of_room else "token_cap"
        trace.last_observation, standing = last.answer, self.course.standing
        if step.done:
            return "done"
        if sum(move.is_bad for move in standing[-settings.max_bad_actions :]) == settings.max_bad_actions:
            return "bad_actions"
        return "turn_cap" if len(standing) == settings.max_turns else None

    async def hear(self, text: str) -> None:
        """In a team, the answer to a move comes once the others have made theirs. Raises `GuardStop`."""
        *earlier, last = self.course.moves
        assert last.sent, "only a move that was carried out can have answered an ask"
        self.course = replace(
            self.course, moves=(*earlier, replace(last, results=append_ask(last.results, text)))
        )
        await self._show_results(last.sent, done=False)
        self._trace.last_observation = self.course.moves[-1].answer

    async def _reply(
        self, temperature: float, barred: Collection[str], unlike: Collection[str]
    ) -> Turn | None:
        past, new = self.course.context(self._settings)
        if tuple(past) != self._heard:
            self._conversation = self._harness.client.new_conversation(past)
        moves = await self._env.allowed_actions() if self._settings.allowed_actions else []
        for shunned in (barred, [move.line for move in self.course.retried], unlike):
            moves = [move for move in moves if self._line([move]) not in shunned] or moves
        turn = await self._conversation.reply(
            new,
            replace(self._trace, temperature=temperature),
            [as_reply(move, self._harness.prompt.call_format) for move in moves],
        )
        self._heard = (*past, *new, *([self._as_remembered(turn)] if turn else ()))
        return turn

    async def _carry_out(self, turn: Turn, barred: Collection[str]) -> Step:
        """Carry the reply out, if it may be, and add it to the course."""
        guards, course = self._harness.guards, self.course
        action, sent = self._read(turn), None
        line = self._line(action.calls or [action.text]) if isinstance(action, Action) else turn.reply.strip()
        try:
            if (reply := await guards.passed("output", turn.reply)) != turn.reply:
                action = self._read(replace(turn, reply=reply, reply_ids=(), sampler_logprobs=()))
            if line in barred and not self._settings.allowed_actions:
                raise GuardRefusal(ALREADY_TRIED)
            if isinstance(action, Action):
                await guards.permit(action, self._env.task)
            step = await step_env(self._env, sent := action)
        except GuardRefusal as refusal:
            step = Step((str(refusal),), status="invalid")
        if isinstance(sent, BadCall):
            turn = replace(turn, status="malformed", malformation=sent.kind)
        else:
            turn = replace(turn, status=step.status, shaping=step.shaping, weight=turn_weight(step))
        self._trace.turns[-1] = turn

        taken_back = turn.is_bad and not step.done and len(course.retried) < self._settings.retries
        made = Transition(
            turn=len(self._trace.turns) - 1,
            line=line,
            sent=sent,
            results=tuple(step.observation),
            reply=self._heard[-1],
            answer=(),
            is_bad=turn.is_bad,
            taken_back=taken_back,
            images=tuple(step.images),
        )
        self.course = replace(course, moves=(*course.moves, made))  # it stands even if a guard stops here
        await self._show_results(action, done=step.done)
        return step

    async def _show_results(self, action: Action | BadCall, *, done: bool) -> None:
        harness, course, (*earlier, last) = self._harness, self.course, self.course.moves
        results = [await harness.guards.filter_input(text) for text in last.results]
        history = [move.line for move in course.standing]
        scene = Scene(course.task, history, () if done else await _listed(harness, self._env))
        answer = harness.formatter.framed(harness.observation_messages(action, results, last.images), scene)
        self.course = replace(course, moves=(*earlier, replace(last, answer=answer)))

    async def _summarise(self) -> None:
        """Each time that a second window has filled, so that the context stays as it is in between."""
        course, window = self.course, self._settings.window
        unsummarised = course.standing[course.summarised :]
        if self._settings.context == "summary" and len(unsummarised) >= 2 * window:
            story = course.story(unsummarised[:window])
            request = f"Earlier summary: {course.summary}\n{story}" if course.summary else story
            summary = await self._harness.asides.say("summary", request, self._trace)
            self.course = replace(course, summary=summary, summarised=course.summarised + window)

    def _read(self, turn: Turn) -> Action | BadCall:
        prompt = self._harness.prompt
        if turn.finish_reason == "length" and (prompt.call_format or not prompt.env.accepts_cut_replies):
            return BadCall("cut", "")
        return self._harness.parse_reply(turn.reply, self._conversation.prefill, turn.reply_ids)

    def _line(self, moves: Sequence[Move]) -> str:
        return "; ".join(as_reply(move, LineFormat(self._harness.prompt.tools)).strip() for move in moves)

    def _as_remembered(self, turn: Turn) -> Message:
        drops, opening = self._settings.earlier_reasoning == "drop", self._conversation.prefill
        return Message.of("assistant", without_reasoning(turn.reply, opening) if drops else turn.reply)


async def step_env(env: EpisodeEnv, action: Action | BadCall) -> Step:
    return Step((env.refuse(action),)) if isinstance(action, BadCall) else await env.step(action)


def turn_weight(step: Step) -> float:
    """A call that met a bug is trained neither for nor against, unless its reply also ended the episode.

    Leaving the whole episode out would let a model that is failing escape its score by crashing a tool.
    """
    return 0.0 if isinstance(step, ToolBugStep) and not step.done else 1.0


async def _listed(harness: "Harness", env: EpisodeEnv) -> list[str]:
    moves = await env.allowed_actions() if harness.settings.lists_actions else ()
    lines = (as_reply(move, LineFormat(harness.prompt.tools)) for move in moves)
    return [await harness.guards.filter_input(line) for line in lines]


async def _replay(
    course: History, opening: Sequence[Message], env: EpisodeEnv, irreversible: set[str]
) -> None:
    def differs(turn: int) -> Outage:
        return Outage("state", f"a replay saw something else at turn {turn}; {_DEFINE_SNAPSHOTS}")

    if tuple(opening) != course.opening:
        raise differs(1)
    for turn, move in enumerate(course.moves, 2):
        if isinstance(move.sent, Action) and irreversible & {call.name for call in move.sent.calls}:
            raise Outage("state", f"an irreversible tool cannot be replayed; {_DEFINE_SNAPSHOTS}")
        step = await step_env(env, move.sent) if move.sent else None
        if step and (tuple(step.observation), tuple(step.images)) != (move.results, move.images):
            raise differs(turn)


def _own_copy(snapshot: object) -> object:
    """Forks play at the same time, and must share no state, whatever the environment hands out or keeps."""
    try:
        return copy.deepcopy(snapshot)
    except Exception as error:
        raise Outage("state", f"a snapshot cannot be copied ({error}); make it of plain values") from None
