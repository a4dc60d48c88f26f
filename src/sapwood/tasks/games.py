"""What zero-sum games of two players have in common."""

from sapwood.core.episode import Score
from sapwood.core.task import Task
from sapwood.envs.teams import Role, Team

SEATS = ("first", "second")


class Game(Team):
    """A zero-sum game of two players.

    Training tasks are self-play. A held-out task gives the model one `seat`, against a fixed opponent.
    Success is that seat's payoff, scaled to lie from 0 to 1; in self-play, the first seat's.
    """

    roles = {seat: Role() for seat in SEATS}
    stake = 1.0  # the most that can be lost
    payoff: float  # the first seat's, once the script has ended
    to_move = 0  # an index of `SEATS`

    def verify(self, task: Task) -> Score:
        # If the game was cut short, the player who was to move loses the whole stake.
        forfeit = self.stake if self.to_move else -self.stake
        first_payoff = forfeit if self.unanswered else self.payoff
        payoffs = dict(zip(SEATS, (first_payoff, -first_payoff), strict=True))
        seat = task.data.get("seat", SEATS[0])
        return Score(0.5 + payoffs[seat] / (2 * self.stake), own=payoffs)

    def is_opponents_move(self, task: Task) -> bool:
        """Return whether the fixed opponent is to move, which it never is in self-play."""
        return "seat" in task.data and task.data["seat"] != SEATS[self.to_move]
