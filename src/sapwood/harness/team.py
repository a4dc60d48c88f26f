"""A team's episode. Each player is an `Attempt` in its role's harness, and hears only what it is asked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from sapwood.core.background import gather
from sapwood.core.digest import derive_seed, digest
from sapwood.core.env import Action, Move, Step
from sapwood.core.episode import Ending, Score, Turn
from sapwood.core.errors import suggest
from sapwood.core.message import Message
from sapwood.envs.layers.base import EnvWrapper
from sapwood.envs.live import EpisodeEnv, Outage
from sapwood.envs.scripted import ScriptedEpisode
from sapwood.envs.teams import Ask, TeamRound
from sapwood.harness.attempt import Attempt
from sapwood.harness.harness import Harness, Verdict
from sapwood.harness.history import PlayerState, TeamForkPoint
from sapwood.harness.parts.guards import GuardStop
from sapwood.harness.parts.search import Open
from sapwood.harness.token_client import TokenClient
from sapwood.harness.trace import Fork, Trace

MAX_PLAYERS = 256


@dataclass(frozen=True)
class TeamHarness(Harness):
    roles: Mapping[str, Harness]
    frozen: Collection[str]

    async def run(self, open_env: Open, trace: Trace) -> tuple[Ending, Verdict | None]:
        ending, score = await super().run(open_env, trace)
        if isinstance(score, Score):
            for name in score.own:
                if name.partition(".")[0] not in self.roles:
                    mend = suggest(name, self.roles).rstrip(".")
                    raise Outage("verifier", f"verify rewarded {name!r:.60}, which is no role. {mend}")
        return ending, score

    async def play(self, env: EpisodeEnv, trace: Trace) -> Ending:
        try:
            return await _Match(self, env, trace).play()
        except GuardStop:
            return "guard"

    @property
    def digest(self) -> str:
        return digest({role: harness.digest for role, harness in self.roles.items()})

    def demonstration_turns(self, played: ScriptedEpisode) -> tuple[Turn, ...]:
        """Without the roles behind a url, as they have no tokens."""
        asks = [ask for one in played.exchanges if (ask := one.ask)]
        turns = {
            player: iter(self.roles[role].demonstration_turns(played.of_player(player)))
            for player, role in {ask.player: ask.role for ask in asks}.items()
            if isinstance(self.roles[role].client, TokenClient)
        }
        told = ((ask, next(turns.get(ask.player, iter(())), None)) for ask in asks)
        return tuple(self.seated(turn, ask) for ask, turn in told if turn)

    def seated(self, turn: Turn, ask: Ask) -> Turn:
        """A frozen role's tokens are recorded as not sampled, which keeps them out of every loss."""
        logprobs = (None,) * len(turn.reply_ids) if ask.role in self.frozen else turn.sampler_logprobs
        return replace(turn, role=ask.role, seat=ask.seat, sampler_logprobs=logprobs)


@dataclass
class _View(EnvWrapper):
    """The environment as one player has it."""

    ask: Ask
    sent: list[Action]  # by all players

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return (Message.of("user", self.ask.text),)

    async def allowed_actions(self) -> Sequence[Move]:
        return self.ask.options

    async def step(self, action: Action) -> Step:
        self.sent.append(action := replace(action, role=self.ask.player))
        return await self.inner.step(action)


@dataclass
class _Player:
    view: _View
    trace: Trace
    attempt: Attempt
    heard: int  # the round of its last ask
    ending: Ending | None = None  # a limit, which ends the episode if it is asked again
    recorded: int = 0  # of its turns, in the episode's trace


class _Match:
    def __init__(self, harness: TeamHarness, env: EpisodeEnv, trace: Trace) -> None:
        self._harness, self._env, self._trace = harness, env, trace
        self._players: dict[str, _Player] = {}
        self._sent: list[Action] = []
        self._seed = trace.seed  # the environment's

    async def play(self) -> Ending:
        trace, number = self._trace, 0
        await (self._resume(trace.fork) if trace.fork else self._env.reset(self._seed))
        while True:
            present: TeamRound = await self._env.call("present_round")
            if trace.fork_points is not None and present.number > number:
                trace.fork_points[len(trace.turns)] = await self._place(present)
            number = present.number
            players = [await self._addressed(ask, number) for ask in present.asks]
            able = [player for player in players if not player.ending]
            if not able:
                return players[0].ending or "done"
            turns = await gather(player.attempt.speak(trace.temperature) for player in able)
            for player, turn in zip(able, turns, strict=True):  # in order, so that timing changes nothing
                player.ending = await player.attempt.follow(turn)
                self._record(player)
                if player.ending == "guard":
                    return "guard"
            if able[-1].ending and not (await self._env.call("present_round")).asks:
                trace.last_observation = tuple(
                    message for message in able[-1].trace.last_observation if message.text
                )
                is_cut = any(turn.finish_reason == "length" and turn.sampled_tokens for turn in trace.turns)
                return "token_cap" if is_cut else "done"

    async def _addressed(self, ask: Ask, number: int) -> _Player:
        """Its player, who has now heard it."""
        if player := self._players.get(ask.player):
            if player.heard != number and not player.ending:
                player.view.ask, player.heard = ask, number
                await player.attempt.hear(ask.text)
            return player
        if len(self._players) == MAX_PLAYERS:
            raise Outage("state", f"play asked over {MAX_PLAYERS} players; use fewer seats")
        view = _View(self._env, ask, self._sent)
        trace = self._trace_of(ask.player)
        attempt = await Attempt.begin(self._harness.roles[ask.role], view, trace)
        return self._players.setdefault(ask.player, _Player(view, trace, attempt, number))

    def _trace_of(self, player: str) -> Trace:
        whole = self._trace
        turns = [turn for turn in whole.turns if turn.player == player]
        return Trace(derive_seed(whole.seed, player), whole.temperature, turns, group_id=whole.group_id)

    def _record(self, player: _Player) -> None:
        new = player.trace.turns[player.recorded :]
        player.recorded = len(player.trace.turns)
        self._trace.turns += [self._harness.seated(turn, player.view.ask) for turn in new]

    async def _place(self, present: TeamRound) -> TeamForkPoint:
        seats = [
            PlayerState(p.view.ask, await p.attempt.place(), p.heard, p.ending)
            for p in self._players.values()
        ]
        return TeamForkPoint(self._seed, tuple(self._sent), present, tuple(seats))

    async def _resume(self, fork: Fork) -> None:
        """A script cannot be copied, so the environment is played again up to there."""
        place = fork.point
        assert isinstance(place, TeamForkPoint)
        irreversible = {
            tool for harness in self._harness.roles.values() for tool in harness.irreversible_tools
        }
        if any(call.name in irreversible for action in place.sent for call in action.calls):
            raise Outage("state", "an irreversible tool cannot be replayed; fork a team only before it")
        self._seed = place.seed
        self._sent += place.sent
        self._trace.turns += fork.turns[: fork.branch.turn]
        await self._env.reset(place.seed)
        for action in place.sent:
            await self._env.step(action)
        if await self._env.call("present_round") != place.round:
            raise Outage(
                "state", "a replay asked something else; in play, draw only from random.Random(seed)"
            )
        for ask, own, heard, ending in place.seats:
            view = _View(self._env, ask, self._sent)
            trace = self._trace_of(ask.player)
            attempt = Attempt(self._harness.roles[ask.role], view, trace, own)
            self._players[ask.player] = _Player(view, trace, attempt, heard, ending, len(trace.turns))
