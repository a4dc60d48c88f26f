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
from sapwood.worlds.images import BadSql, DbImage, Values, query, run_script


@dataclass(frozen=True)
class Closing:
    """How the agent ended the episode."""

    answer: str = ""
    declined: bool = False


@dataclass(frozen=True)
class Goal:
    """The changes and the answer that solve one task."""

    start: DbImage
    end: DbImage  # the state after the required changes
    required: Changes
    allowed: Changes
    ignored: Collection[str]
    answer: str | float | None
    forbidden: bool

    def compare(self, state: DbImage) -> tuple[Changes, Changes]:
        """Return the required changes that `state` lacks, and those that it should not have."""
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
    """Return the state that a task's episodes start in: the world's first state after the set-up."""
    with reporting_bad_sql(f"template {template.name}", "setup"):
        return run_script(image, template.setup, values)


def goal_of(template: Template, values: Values, start: DbImage, ignored: Collection[str]) -> Goal:
    owner = f"template {template.name}"
    ignored = {*ignored, *template.ignored}
    with reporting_bad_sql(owner, "required"):
        end = run_script(start, template.required, values)
    required = changes(start, end, ignored)

    allowed = Changes()
    if template.allowed:
        with reporting_bad_sql(owner, "allowed"):
            permitted = changes(start, run_script(end, template.allowed, values), ignored)
            # `allowed` runs on top of `required`, so the required changes must all still be there.
            if required - permitted:
                raise BadSql("it changes what `required` wrote. To leave a column free, list it in `ignored`")
        allowed = permitted - required

    answer = None
    if template.answer:
        with reporting_bad_sql(owner, "answer"):
            answer = _query_one_value(end, template.answer, values)
    return Goal(
        start=start,
        end=end,
        required=required,
        allowed=allowed,
        ignored=ignored,
        answer=answer,
        forbidden=bool(template.forbidden),
    )


@contextmanager
def reporting_bad_sql(owner: str, field: str) -> Iterator[None]:
    """Turn `BadSql` into an `InputError` that names the field which holds the SQL."""
    try:
        yield
    except BadSql as error:
        problem = str(error).rstrip(".")
        raise InputError(f"In {owner}, `{field}` fails: {problem}. Fix its SQL.", "tasks") from None


def _query_one_value(image: DbImage, sql: str, values: Values) -> Any:
    cells = [cell for row in query(image, sql, values) for cell in row.values()]
    if len(cells) != 1 or cells[0] in (None, ""):
        raise BadSql(f"it must give one value, and gives {cells!r:.80} for {dict(values)!r:.120}")
    return cells[0]
