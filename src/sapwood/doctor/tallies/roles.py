"""The tally of each role's rewards and advantages."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from sapwood.core.episode import AGENT
from sapwood.doctor.tallies.series import Series
from sapwood.logs.records import Move, RoleSignal, Rollout

MAX_ROLES = 50
MAX_GROUPS = 2000  # the latest
ROUNDING = 1e-4


class Disparity(NamedTuple):
    """How much wider one role's advantages spread than another's, within a group."""

    ratio: float
    widest: str
    narrowest: str


@dataclass(slots=True)
class Moments:
    """The running sums that give a mean and a variance."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value * value

    def rms_about(self, centre: float) -> float:
        """Return the root mean square distance from `centre`."""
        mean_square = (self.squares - 2 * centre * self.total) / self.count + centre**2
        # Rounding can take the difference of the sums just below 0.
        return math.sqrt(max(0.0, mean_square))

    @property
    def deviation(self) -> float:
        return self.rms_about(self.total / self.count)


@dataclass
class RoleTally:
    """The rewards and advantages of each role's turns."""

    rewards: dict[str, Moments] = field(default_factory=lambda: defaultdict(Moments))
    advantages: dict[str, Moments] = field(default_factory=lambda: defaultdict(Moments))  # other than 0
    series: dict[tuple[str, RoleSignal], Series] = field(default_factory=lambda: defaultdict(Series))
    # One for each group in which several roles have something to learn.
    disparities: deque[Disparity] = field(default_factory=lambda: deque(maxlen=MAX_GROUPS))
    _sum_to_zero: bool = True  # whether the own rewards have, in every episode so far
    _most_rewarded_players: int = 0  # that had an own reward in one episode
    _group: tuple[int | None, str] = (None, "")
    _group_advantages: dict[str, Moments] = field(default_factory=lambda: defaultdict(Moments))

    def add(self, rollout: Rollout) -> None:
        if rollout.reward is None:
            return
        group = (rollout.step, rollout.group or rollout.task)
        if group != self._group:
            self._close_group()
            self._group = group
        own = {(move.role, move.seat): move.reward for move in rollout.moves if move.reward is not None}
        if len(own) > 1 and abs(sum(own.values())) >= ROUNDING:
            self._sum_to_zero = False
        self._most_rewarded_players = max(self._most_rewarded_players, len(own))
        for move in rollout.moves:
            if move.role in self.rewards or len(self.rewards) < MAX_ROLES:
                reward = rollout.reward if move.reward is None else move.reward
                self._count(move, reward, rollout.step)
        # The curve of rewards has each player once, however many turns it took.
        for role, seat in dict.fromkeys((move.role, move.seat) for move in rollout.moves):
            if role != AGENT and role in self.rewards:
                self.series[role, "reward"].add(rollout.step, own.get((role, seat), rollout.reward))

    @property
    def have_own_rewards(self) -> bool:
        """Whether this is a team whose players are rewarded each for itself."""
        return self._most_rewarded_players > 0 and AGENT not in self.rewards

    @property
    def are_zero_sum(self) -> bool:
        return self.have_own_rewards and self._sum_to_zero and self._most_rewarded_players > 1

    def learn_in_turn(self, *roles: str) -> bool:
        """Return whether these roles learn in different steps, where neither can drown the other."""
        learning_steps = []
        for role in roles:
            if (role, "signal") in self.series:
                shares = self.series[role, "signal"].curve().by_step()
                learning_steps.append({step for step, share in shares.items() if share})
        return bool(learning_steps) and not set.intersection(*learning_steps)

    def _close_group(self) -> None:
        deviations = [(moments.deviation, role) for role, moments in self._group_advantages.items()]
        learning = [(deviation, role) for deviation, role in deviations if deviation > ROUNDING]
        if len(learning) > 1:
            largest, widest = max(learning)
            smallest, narrowest = min(learning)
            self.disparities.append(Disparity(largest / smallest, widest, narrowest))
        self._group_advantages.clear()

    def _count(self, move: Move, reward: float, step: int | None) -> None:
        role = move.role
        self.rewards[role].add(reward)
        if move.advantage:
            self.advantages[role].add(move.advantage)
        if role == AGENT:
            return
        if move.status:
            self.series[role, "invalid"].add(step, move.status in ("malformed", "invalid"))
        if move.advantage is not None:
            self._group_advantages[role].add(move.advantage)
            self.series[role, "advantage"].add(step, move.advantage)
            self.series[role, "signal"].add(step, move.advantage != 0)
