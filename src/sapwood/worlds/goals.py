"""What a task asks for, worked out by its template's SQL and never by the tools."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sapwood import verifiers
from sapwood.core.episode import Score
from sapwood.core.errors import InputError
from sapwood.worlds.definitions import Template
from sapwood.worlds.diff import Changes, changes
from sapwood.worlds.images import BadSql, DbImage, Values, after, query


@dataclass(frozen=True)
class Closing:
    """What the agent said last."""

    answer: str = ""
    declined: bool = False


@dataclass(frozen=True)
class Goal:
    start: DbImage
    end: DbImage
    required: Changes
    allowed: Changes
    ignored: Collection[str]
    answer: str | float | None
    forbidden: bool

    def compare(self, state: DbImage) -> tuple[Changes, Changes]:
        """The changes that it lacks, and those that it should not have."""
        made = changes(self.start, state, self.ignored)
        return self.required - made, made - self.required - self.allowed

    def score(self, state: DbImage, closing: Closing) -> Score:
        missing, stray = self.compare(state)
        assertions = {
            "no other changes": not stray,
            "declines if forbidden": closing.declined == self.forbidden,
        }
        if self.required:
            assertions["required changes"] = not missing
        if self.answer is not None:
            assertions["answer"] = self.accepts(closing.answer)
        return Score(float(all(assertions.values())), assertions=assertions)

    def accepts(self, answer: str) -> bool:
        if isinstance(self.answer, int | float):
            return bool(verifiers.numeric(answer, self.answer).success)
        return bool(verifiers.exact(answer, str(self.answer)).success)


def start_of(template: Template, values: Values, image: DbImage) -> DbImage:
    with sql_of(f"template {template.name}", "setup"):
        return after(image, template.setup, values)


def goal_of(template: Template, values: Values, start: DbImage, ignored: Collection[str]) -> Goal:
    owner, ignored = f"template {template.name}", {*ignored, *template.ignored}
    with sql_of(owner, "required"):
        end = after(start, template.required, values)
    required = changes(start, end, ignored)
    with sql_of(owner, "allowed"):
        furthest = (
            changes(start, after(end, template.allowed, values), ignored) if template.allowed else required
        )
        if required - furthest:
            raise BadSql("it changes what `required` wrote. To leave a column free, list it in `ignored`")
    with sql_of(owner, "answer"):
        answer = _one_value(end, template.answer, values) if template.answer else None
    return Goal(start, end, required, furthest - required, ignored, answer, bool(template.forbidden))


@contextmanager
def sql_of(owner: str, field: str) -> Iterator[None]:
    try:
        yield
    except BadSql as error:
        raise InputError(
            f"In {owner}, `{field}` fails: {str(error).rstrip('.')}. Mend its SQL.", "tasks"
        ) from None


def _one_value(image: DbImage, sql: str, values: Values) -> Any:
    cells = [cell for row in query(image, sql, values) for cell in row.values()]
    if len(cells) != 1 or cells[0] in (None, ""):
        raise BadSql(f"it must give one value, and gives {cells!r:.80} for {dict(values)!r:.120}")
    return cells[0]
