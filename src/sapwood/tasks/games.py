"""What zero-sum games of two players have in common."""

from sapwood.core.episode import Score
from sapwood.core.task import Task
from sapwood.envs.teams import Role, Team

SEATS = ("first", "second")


class Game(Team):
    """Training tasks are self-play. A held-out task gives the model one `seat`, against a fixed opponent.

    Success is that seat's payoff, scaled to lie from 0 to 1; in self-play, the first seat's.
    """

    roles = {seat: Role() for seat in SEATS}
    stake = 1.0  # the most that can be lost
    payoff: float  # the first seat's, once the script has ended
    to_move = 0

    def verify(self, task: Task) -> Score:
        forfeit = self.stake if self.to_move else -self.stake
        payoffs = dict(
            zip(SEATS, (first := forfeit if self.unanswered else self.payoff, -first), strict=True)
        )
        return Score(0.5 + payoffs[task.data.get("seat", SEATS[0])] / (2 * self.stake), own=payoffs)

    def is_opponents_move(self, task: Task) -> bool:
        return task.data.get("seat", SEATS[self.to_move]) != SEATS[self.to_move]
