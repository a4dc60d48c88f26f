"""Plays fixed replies in the real environment, without a model."""

import itertools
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

_QUOTED_CHARACTERS = 80  # of the last move, in a message


@dataclass(frozen=True)
class Exchange:
    """One move, and what the environment answered."""

    move: Move
    results: Sequence[str]
    status: str
    ask: Ask | None = None  # in a team: what the move replied to
    round: int = 0
    images: Sequence[Image] = ()


RenderExchange = Callable[[Exchange], Sequence[Message]]  # the move and its results, in a harness's format


@dataclass
class ScriptedEpisode:
    """An episode of fixed moves, with its score or the failure that kept it from one."""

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
        """The number of moves, or in a team that of the player who makes most."""
        by_player = Counter(exchange.ask.player if exchange.ask else None for exchange in self.exchanges)
        return max(by_player.values(), default=0)

    @property
    def first_tool_error(self) -> str | None:
        for exchange in self.exchanges:
            if exchange.status == "tool_error":
                return " ".join(exchange.results)
        return None

    @property
    def verdict(self) -> str:
        """How it ended, as the end of a sentence."""
        if self.failure:
            return f"could not be played: {self.failure.summary}"
        if not self.score:
            return "was not scored"
        if not self.exchanges:
            return f"scores {self.score.outcome:g}"
        last_move = as_reply(self.exchanges[-1].move, None)
        return f"scores {self.score.outcome:g}, ending with {last_move[-_QUOTED_CHARACTERS:]!r}"

    def messages_after_opening(self, render: RenderExchange) -> list[Message]:
        """The conversation from the first move to the last, whose result is left out."""
        if not self.exchanges:
            return []
        *earlier, last = map(render, self.exchanges)
        return [*itertools.chain.from_iterable(earlier), last[0]]

    def as_example(self, render: RenderExchange) -> list[Message]:
        """The conversation as a few-shot example, which has no system message of its own."""
        opening = [message for message in self.opening if message.speaker != "system"]
        return [*opening, *self.messages_after_opening(render)]

    def of_player(self, player: str) -> "ScriptedEpisode":
        """What one player of a team saw and did. Its next ask is the result of its reply to the last."""
        exchanges = []
        asks = []
        for exchange in self.exchanges:
            if exchange.ask and exchange.ask.player == player:
                exchanges.append(exchange)
                asks.append(exchange.ask.text)
        for index in range(len(exchanges) - 1):
            exchange = exchanges[index]
            if exchange.round != exchanges[index + 1].round:
                exchanges[index] = replace(exchange, results=append_ask(exchange.results, asks[index + 1]))
        return replace(self, opening=[Message.of("user", asks[0])], exchanges=exchanges)

    async def play_move(self, move: Move, live: EpisodeEnv, env: Env) -> None:
        """Step `live` and record the exchange, unless the episode has ended. `env` gives the tools."""
        if self.done:
            return
        ask = None
        round_number = 0
        if isinstance(env, Team):
            team_round = await live.call("present_round")
            ask = team_round.asks[0]
            round_number = team_round.number
            env = env.as_role(ask.role)
        action = as_action(move, env)
        step = await live.step(action)
        exchange = Exchange(
            move=action.calls[0] if action.calls else move,
            results=step.observation,
            status=step.status,
            ask=ask,
            round=round_number,
            images=step.images,
        )
        self.exchanges.append(exchange)
        self.done = step.done


async def play_moves(
    moves: Sequence[Move],
    task: Task,
    env: Env,
    pool: EnvPool,
    after_reset: Callable[[], Awaitable[object]] | None = None,
    seed: int = 0,
) -> ScriptedEpisode:
    """Play and score the moves in a new instance. An outage becomes the episode's `failure`."""
    episode = ScriptedEpisode()
    try:
        async with pool.open(task) as live:
            episode.opening = await live.reset(seed)
            if after_reset:
                await after_reset()
            for move in moves:
                await episode.play_move(move, live, env)
            episode.score = await live.verify()
    except Outage as outage:
        episode.failure = outage.failure
    return episode


async def play_reference(task: Task, env: Env, pool: EnvPool) -> ScriptedEpisode | None:
    """Play the task's reference solution, or give None if it has none."""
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
    """The moves of the task's reference solution. The list is empty if it has none."""
    try:
        reference = env.reference(task) or ()
        moves: list[Move] = [reference] if isinstance(reference, str) else list(reference)
    except Exception as error:
        raise Outage("tasks", f"reference raised {describe_error(error)}") from error
    if not all(isinstance(move, str | ToolCall) for move in moves):
        raise Outage("tasks", f"reference gave {moves!r:.80}; give a list of texts or ToolCalls")
    return moves


def as_action(move: Move, env: Env) -> Action:
    """Parse a move as a model's reply would be. With tools, text is read in the line format."""
    if not (isinstance(move, str) or (env.tools and isinstance(move, ToolCall))):
        raise Outage("tasks", f"{move!r:.80} is neither text nor a call to one of its tools")
    if not env.tools:
        return Action(without_reasoning(str(move)), with_reasoning=str(move))
    format_class = LineFormat if isinstance(move, str) else HermesFormat
    call_format = format_class(env.tools, accepts_text=env.accepts_text)
    calls = call_format.parse(as_reply(move, call_format))
    if isinstance(calls, BadCall):
        raise Outage("tasks", f"{move!r:.80} is a malformed call ({calls.kind})")
    return Action(as_reply(move, LineFormat(env.tools)), calls)
