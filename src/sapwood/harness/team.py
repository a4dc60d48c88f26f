"""A team's episode. Each player makes an `Attempt` in its role's harness, and sees only what it is asked."""

from collections.abc import Collection, Iterator, Mapping, Sequence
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
from sapwood.harness.env_control import OpenEnv
from sapwood.harness.harness import Harness, VerifierResult
from sapwood.harness.history import PlayerState, TeamForkPoint
from sapwood.harness.parts.guards import GuardStop
from sapwood.harness.token_client import TokenClient
from sapwood.harness.trace import Fork, Trace

MAX_PLAYERS = 256


@dataclass(frozen=True)
class TeamHarness(Harness):
    """Plays a `Team` round by round, with a harness for each role."""

    roles: Mapping[str, Harness]
    frozen: Collection[str]  # the roles that are not trained

    async def play_and_verify(self, open_env: OpenEnv, trace: Trace) -> tuple[Ending, VerifierResult | None]:
        ending, result = await super().play_and_verify(open_env, trace)
        if isinstance(result, Score):
            for player in result.own:
                role, _, _ = player.partition(".")
                if role not in self.roles:
                    fix = suggest(player, self.roles).rstrip(".")
                    raise Outage("verifier", f"verify rewarded {player!r:.60}, which is no role. {fix}")
        return ending, result

    async def play(self, env: EpisodeEnv, trace: Trace) -> Ending:
        try:
            return await _TeamEpisode(self, env, trace).play()
        except GuardStop:
            return "guard"

    @property
    def digest(self) -> str:
        return digest({role: harness.digest for role, harness in self.roles.items()})

    def demonstration_turns(self, scripted: ScriptedEpisode) -> tuple[Turn, ...]:
        """The players' turns in the order of their asks. A role behind a URL has no tokens, so no turns."""
        asks = [exchange.ask for exchange in scripted.exchanges if exchange.ask]
        turns_left: dict[str, Iterator[Turn]] = {}
        turns = []
        for ask in asks:
            harness = self.roles[ask.role]
            if not isinstance(harness.client, TokenClient):
                continue
            if ask.player not in turns_left:
                turns_left[ask.player] = iter(harness.demonstration_turns(scripted.of_player(ask.player)))
            turn = next(turns_left[ask.player], None)  # they run out if the player's context is full
            if turn:
                turns.append(self.assign_turn(turn, ask))
        return tuple(turns)

    def assign_turn(self, turn: Turn, ask: Ask) -> Turn:
        """The turn, marked as that of the player who was asked."""
        turn = replace(turn, role=ask.role, seat=ask.seat)
        if ask.role in self.frozen:  # tokens that count as not sampled are in no loss
            return replace(turn, sampler_logprobs=(None,) * len(turn.reply_ids))
        return turn


@dataclass
class _PlayerEnv(EnvWrapper):
    """The team's environment as one player sees it."""

    ask: Ask  # the player's last
    team_actions: list[Action]  # shared by all players, for a fork to replay

    async def reset(self, seed: int) -> tuple[Message, ...]:
        return (Message.of("user", self.ask.text),)

    async def allowed_actions(self) -> Sequence[Move]:
        return self.ask.options

    async def step(self, action: Action) -> Step:
        action = replace(action, role=self.ask.player)
        self.team_actions.append(action)
        return await self.inner.step(action)


@dataclass
class _Player:
    env: _PlayerEnv
    trace: Trace  # of its own turns
    attempt: Attempt
    last_round: int  # in which it was asked
    ending: Ending | None = None  # a limit that it has reached, which ends the episode if it is asked again
    recorded_turns: int = 0  # how many of its turns the episode's trace has

    async def sample(self) -> Turn | None:
        observation = await self.attempt.observe()
        return await self.attempt.sample(observation, self.trace.temperature)

    async def step(self, turn: Turn | None) -> None:
        if turn is None:
            self.ending = "context_limit"
        else:
            self.ending = await self.attempt.step(turn, self.attempt.parse(turn))

    async def state(self) -> PlayerState:
        return PlayerState(self.env.ask, await self.attempt.fork_point(), self.last_round, self.ending)


class _TeamEpisode:
    """The players of one episode, and the rounds in which the team's script asks them."""

    def __init__(self, harness: TeamHarness, env: EpisodeEnv, trace: Trace) -> None:
        self._harness = harness
        self._env = env
        self._trace = trace
        self._env_seed = trace.fork.point.seed if trace.fork else trace.seed
        self._players: dict[str, _Player] = {}
        self._actions: list[Action] = []

    async def play(self) -> Ending:
        trace = self._trace
        if trace.fork:
            await self._resume(trace.fork)
        else:
            await self._env.reset(self._env_seed)
        last_round = 0
        while True:
            # A round repeats until all its asks have usable replies, but it is forked only at its start.
            current = await self._current_round()
            if trace.fork_points is not None and current.number > last_round:
                trace.fork_points[len(trace.turns)] = await self._fork_point(current)
            last_round = current.number

            asked = [await self._deliver(ask, current.number) for ask in current.asks]
            active = [player for player in asked if not player.ending]
            if not active:
                return asked[0].ending or "done"

            # The players sample at once, and then step in order, so that timing changes nothing.
            turns = await gather(player.sample() for player in active)
            for player, turn in zip(active, turns, strict=True):
                await player.step(turn)
                self._record_turns(player)
                if player.ending == "guard":
                    return "guard"

            last_player = active[-1]
            if last_player.ending and not (await self._current_round()).asks:
                return self._finish(last_player)

    async def _current_round(self) -> TeamRound:
        current: TeamRound = await self._env.call("present_round")
        return current

    async def _deliver(self, ask: Ask, round_number: int) -> _Player:
        """Show an ask to its player, unless that has seen it. A player's first ask begins its attempt."""
        player = self._players.get(ask.player)
        if player is None:
            return await self._add_player(ask, round_number)
        if player.last_round != round_number and not player.ending:
            player.env.ask = ask
            player.last_round = round_number
            await player.attempt.extend_observation(ask.text)
        return player

    async def _add_player(self, ask: Ask, round_number: int) -> _Player:
        if len(self._players) == MAX_PLAYERS:
            raise Outage("state", f"play asked over {MAX_PLAYERS} players; use fewer seats")
        env = _PlayerEnv(self._env, ask, self._actions)
        trace = self._player_trace(ask.player)
        attempt = await Attempt.begin(self._harness.roles[ask.role], env, trace)
        self._players[ask.player] = _Player(env, trace, attempt, round_number)
        return self._players[ask.player]

    def _player_trace(self, player: str) -> Trace:
        team = self._trace
        turns = [turn for turn in team.turns if turn.player == player]
        # With a seed and turns of its own, a player's draws do not depend on how often the others have acted.
        return Trace(derive_seed(team.seed, player), team.temperature, turns, team.group_id)

    def _record_turns(self, player: _Player) -> None:
        new_turns = player.trace.turns[player.recorded_turns :]
        player.recorded_turns = len(player.trace.turns)
        self._trace.turns += [self._harness.assign_turn(turn, player.env.ask) for turn in new_turns]

    def _finish(self, last_player: _Player) -> Ending:
        """End an episode whose script has run to its end. It counts as cut if any trained reply was."""
        trace = self._trace
        trace.last_observation = tuple(
            message for message in last_player.trace.last_observation if message.text
        )
        is_cut = any(turn.finish_reason == "length" and turn.sampled_tokens for turn in trace.turns)
        return "token_cap" if is_cut else "done"

    async def _fork_point(self, current: TeamRound) -> TeamForkPoint:
        players = [await player.state() for player in self._players.values()]
        return TeamForkPoint(self._env_seed, tuple(self._actions), current, tuple(players))

    async def _resume(self, fork: Fork) -> None:
        """Go to a fork point. A team's script is a generator, which cannot be copied, so it is replayed."""
        point = fork.point
        assert isinstance(point, TeamForkPoint)
        roles = self._harness.roles
        irreversible = {tool for harness in roles.values() for tool in harness.irreversible_tools}
        if any(call.name in irreversible for action in point.actions for call in action.calls):
            raise Outage("state", "an irreversible tool cannot be replayed; fork a team only before it")
        self._actions += point.actions
        self._trace.turns += fork.kept_turns
        await self._env.reset(point.seed)
        for action in point.actions:
            await self._env.step(action)
        if await self._current_round() != point.round:
            problem = "a replay asked something else; in play, draw only from random.Random(seed)"
            raise Outage("state", problem)

        for state in point.players:
            ask = state.last_ask
            env = _PlayerEnv(self._env, ask, self._actions)
            trace = self._player_trace(ask.player)
            attempt = Attempt(roles[ask.role], env, trace, state.point)
            self._players[ask.player] = _Player(
                env, trace, attempt, state.last_round, state.ending, recorded_turns=len(trace.turns)
            )
