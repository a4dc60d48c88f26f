"""Playing fixed replies in the real environment, without a model."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from sapwood.chat.calls import BadCall, HermesFormat, LineFormat, as_reply
from sapwood.chat.reasoning import without_reasoning
from sapwood.core.env import Action, Env, Move, ToolCall
from sapwood.core.episode import Failure, Score
from sapwood.core.image import Image
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.core.user_code import describe_error
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.teams import Ask, Team, append_ask


@dataclass(frozen=True)
class Exchange:
    move: Move
    results: Sequence[str]
    status: str
    ask: Ask | None = None  # in a team: what it answered
    round: int = 0
    images: Sequence[Image] = ()


RenderExchange = Callable[[Exchange], Sequence[Message]]  # the move and its results, in a harness's format


@dataclass
class ScriptedEpisode:
    opening: Sequence[Message] = ()
    exchanges: list[Exchange] = field(default_factory=list)
    done: bool = False
    score: Score | None = None
    failure: Failure | None = None

    @property
    def solved(self) -> bool:
        return self.score is not None and self.score.solved

    @property
    def has_no_success(self) -> bool:
        """Whether it was scored by reward functions of which none judges correctness."""
        return self.score is not None and self.score.success is None

    @property
    def turns(self) -> int:
        """In a team, of the player who takes most."""
        return max(Counter(one.ask and one.ask.player for one in self.exchanges).values(), default=0)

    @property
    def first_tool_error(self) -> str | None:
        return next((" ".join(e.results) for e in self.exchanges if e.status == "tool_error"), None)

    @property
    def verdict(self) -> str:
        """How it ended, as the end of a sentence."""
        if self.failure:
            return f"could not be played: {self.failure.summary}"
        last = "".join(f", ending with {as_reply(e.move, None)[-80:]!r}" for e in self.exchanges[-1:])
        return f"scores {self.score.outcome:g}{last}" if self.score else "was not scored"

    def messages_after_opening(self, tell: RenderExchange) -> list[Message]:
        """What followed its opening, up to its last move."""
        told = list(map(tell, self.exchanges))
        return [*(message for messages in told[:-1] for message in messages), *(m[0] for m in told[-1:])]

    def as_example(self, tell: RenderExchange) -> list[Message]:
        return [
            *(message for message in self.opening if message.speaker != "system"),
            *self.messages_after_opening(tell),
        ]

    def of_player(self, player: str) -> "ScriptedEpisode":
        """What one of a team saw and did. Its next ask is the result of its reply to the last."""
        own = [(one, one.ask.text) for one in self.exchanges if one.ask and one.ask.player == player]
        heard = [
            one if one.round == later.round else replace(one, results=append_ask(one.results, text))
            for (one, _), (later, text) in zip(own, [*own[1:], own[-1]], strict=True)
        ]
        return replace(self, opening=[Message.of("user", own[0][1])], exchanges=heard)

    async def play_move(self, move: Move, live: EpisodeEnv, env: Env) -> None:
        if self.done:
            return
        ask, number = None, 0
        if isinstance(env, Team):
            present = await live.call("present_round")
            ask = present.asks[0]
            number = present.number
            env = env.as_role(present.asks[0].role)
        step = await live.step(action := as_action(move, env))
        made = action.calls[0] if action.calls else move
        self.exchanges.append(Exchange(made, step.observation, step.status, ask, number, step.images))
        self.done = step.done


async def play_moves(
    moves: Sequence[Move],
    task: Task,
    env: Env,
    pool: EnvPool,
    after_reset: Callable[[], Awaitable[object]] | None = None,
    seed: int = 0,
) -> ScriptedEpisode:
    played = ScriptedEpisode()
    try:
        async with pool.open(task) as live:
            played.opening = await live.reset(seed)
            if after_reset:
                await after_reset()
            for move in moves:
                await played.play_move(move, live, env)
            played.score = await live.verify()
    except Outage as outage:
        played.failure = outage.failure
    return played


async def play_reference(task: Task, env: Env, pool: EnvPool) -> ScriptedEpisode | None:
    """None if the task has no reference solution."""
    try:
        moves = reference_of(task, env)
    except Outage as outage:
        return ScriptedEpisode(failure=outage.failure)
    return await play_moves(moves, task, env, pool) if moves else None


def is_guessed(task: Task, pool: EnvPool) -> bool:
    """Whether its reference solution is only our guess at how the reward functions want its answer."""
    if pool.grader is None:
        return False
    return "reference" not in task.data or pool.grader.rewards.reads("reference")


def reference_of(task: Task, env: Env) -> list[Move]:
    """Empty if there is none."""
    try:
        moves = env.reference(task) or ()
        listed: list[Move] = [moves] if isinstance(moves, str) else list(moves)
    except Exception as error:
        raise Outage("tasks", f"reference raised {describe_error(error)}") from error
    if not all(isinstance(move, str | ToolCall) for move in listed):
        raise Outage("tasks", f"reference gave {listed!r:.80}; give a list of texts or ToolCalls")
    return listed


def as_action(move: Move, env: Env) -> Action:
    """Checked as a model's reply would be. Text for an environment with tools is read as the line format."""
    if not (isinstance(move, str) or (env.tools and isinstance(move, ToolCall))):
        raise Outage("tasks", f"{move!r:.80} is neither text nor a call to one of its tools")
    if not env.tools:
        return Action(without_reasoning(str(move)), with_reasoning=str(move))
    calls = (LineFormat if isinstance(move, str) else HermesFormat)(env.tools, accepts_text=env.accepts_text)
    if isinstance(parsed := calls.parse(as_reply(move, calls)), BadCall):
        raise Outage("tasks", f"{move!r:.80} is a malformed call ({parsed.kind})")
    return Action(as_reply(move, LineFormat(env.tools)), parsed)
