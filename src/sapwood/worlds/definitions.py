"""What a world's author declares beside its tools. All of it is plain data."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Template:
    """A family of tasks, with one for each row of a query.

    A row's columns fill `{name}` in the request and in calls, and `:name` in SQL.
    Calls are in the line format, such as `cancel {booking}`.
    """

    name: str
    _: KW_ONLY
    rows: str
    request: str
    solution: Sequence[str] = ()  # calls. The closing `answer`, `decline` or `done` may be left out
    setup: str = ""  # SQL that makes the state which the episode starts in
    required: str = ""  # SQL that makes the changes which the agent must make
    allowed: str = ""  # SQL that makes those which it may make
    ignored: Collection[str] = ()  # `table` or `table.column`, beside the world's
    answer: str = ""  # a query for one value, asked after the required changes
    forbidden: str = ""  # the call that the request asks for and the rules refuse; declining is then right
    most: int = 60  # the most tasks that it makes
    example: bool = False  # whether one of its rows is a few-shot example, and no task


@dataclass(frozen=True)
class Claim:
    """How a world must behave: after `setup`, the `actions` are accepted, and then the rest is true."""

    says: str
    _: KW_ONLY
    setup: str = ""
    actions: Sequence[str] = ()
    refused: str = ""  # a call
    holds: str = ""  # a query whose first value is true
    never: str = ""  # a query that gives no row. Alone, it must give none in any state
    shows: str = ""  # a query whose values are all in the result of the last action
    hides: str = ""  # a query whose values are not in that result

    @property
    def calls(self) -> list[str]:
        """The actions, and then any call that is to be refused."""
        if self.refused:
            return [*self.actions, self.refused]
        return list(self.actions)

    @property
    def is_invariant(self) -> bool:
        """Whether it must hold in every state."""
        return bool(self.never) and not (self.setup or self.calls or self.holds)
