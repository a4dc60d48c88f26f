"""Finds the column that holds the final answer."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded, evenly_sampled
from sapwood.envs.layouts.accepted import any_of, as_a_whole, right_answers, with_lists_resolved
from sapwood.verifiers.answers import final_answer, normalise
from sapwood.verifiers.extraction import as_number, marked_answers

# A rank wins over those after it. Columns of one rank must agree.
RANKS = (
    ("reward_model.ground_truth",),
    ("final_answer", "final_answers", "final_decision", "final_ans"),
    (
        "answer",
        "ground_truth",
        "answers",
        "ground_truths",
        "groundtruth",
        "expected_answer",
        "correct_answer",
        "right_answer",
        "gold_answer",
        "golden_answer",
        "gold_answers",
        "golden_answers",
        "gt_answer",
        "reference_answer",
        "true_answer",
        "short_answer",
        "short_answers",
        "best_answer",
        "possible_answers",
        "answer_text",
        "answer_number",
        "answer_value",
        "numeric_answer",
        "answers_spans",
        "gold",
        "gt",
        "ans",
    ),
    ("solution", "target", "targets", "output", "label", "expected_output", "expected", "ideal"),
    ("response", "completion", "result", "solutions", "lsolutions", "outputs", "gold_label"),
)
NAMES = tuple(name for rank in RANKS for name in rank)
UNANSWERABLE = "unanswerable"
WITHHELD = "-1"  # every label of a test set whose answers are not public
WORKED_WORDS = 12  # an unmarked text of so many words is no final answer
MAX_DISAGREEMENT = 0.1  # the share of rows in which two columns of one rank may differ
MAX_DISAGREEMENT_WITH_SOLUTION = 0.5  # in a worked solution, one answer has many spellings
_COMPARED_ROWS = 200
_ALIASES = ("answer_aliases", "aliases", "acceptable_answers", "alternative_answers")
_NAMED_AN_ANSWER = re.compile(r"(?:answer|gold|gt|true|correct|expected)_\w+|\w+_(?:answers?|label)")
_ABOUT_AN_ANSWER = re.compile(  # or a model's, or a wrong one
    r"type|_ids?$|start|_end|form|unit|info|expla|reason|source|^(is|has|num)_"
    r"|model|pred|generat|llm|gpt|incorrect|wrong"
)
_COUNT_OF_THINGS = re.compile(r"(-?[\d.,/]+) \([^\d()]+\)")


def find_answers(table: TaskTable, verifier: str, replies: ColumnValues | None) -> ColumnValues | None:
    """Each row's right answers. `replies` are the last turns of the file's conversations, if it has any."""
    chosen = _chosen_answers(table, verifier)
    if chosen:
        return chosen
    ranks = _ranked_columns(table, replies)
    if not ranks:
        return None
    all_columns = [column for rank in ranks for column in rank]
    if verifier != "judge":
        ranks = _without_worked_solutions(table, ranks, verifier)
    best = _best_of_rank(table, ranks[0])
    if all(str(answer) == WITHHELD for answer in best.filled) and best.name == "label":
        raise table.refusal(
            f"every label is {WITHHELD}, so its answers are withheld. Use a file with answers."
        )
    best = with_lists_resolved(table, best, verifier)
    best = _with_gaps_filled(best, all_columns)
    best = _without_nouns(best)
    return _with_aliases(table, best)


def _chosen_answers(table: TaskTable, verifier: str) -> ColumnValues | None:
    """The answers in the column that `env.columns` names, if it names one."""
    column = table.chosen("answer_whole")
    if column:
        return column.mapped(as_a_whole)
    column = table.chosen("answer_any_of")
    if column:
        return column.mapped(decoded).mapped(any_of)
    column = table.chosen("answer")
    if column:
        return with_lists_resolved(table, right_answers(column), verifier)
    return None


def _ranked_columns(table: TaskTable, replies: ColumnValues | None) -> list[list[ColumnValues]]:
    """The columns that may hold answers: known names by their rank, then likely ones, then the replies."""
    likely_names = [
        name
        for name in table.names
        if _NAMED_AN_ANSWER.fullmatch(name)
        and not _ABOUT_AN_ANSWER.search(name)
        and name not in (*NAMES, *_ALIASES)
    ]
    ranks = [list(map(right_answers, table.each(names))) for names in (*RANKS, likely_names)]
    if replies:
        ranks.append([replies])
    return _keep_columns(ranks, lambda column: column.filled)


def _keep_columns(
    ranks: Sequence[Sequence[ColumnValues]], predicate: Callable[[ColumnValues], object]
) -> list[list[ColumnValues]]:
    """The columns that pass, without the ranks that are left empty."""
    kept = [list(filter(predicate, rank)) for rank in ranks]
    return [rank for rank in kept if rank]


def _without_nouns(answers: ColumnValues) -> ColumnValues:
    """Make 15 of "15 (balls)", as ASDiv writes its answers."""

    def number(answer: Any) -> Any:
        match = _COUNT_OF_THINGS.fullmatch(str(answer))
        return match[1] if match else answer

    if answers.mostly(lambda answer: _COUNT_OF_THINGS.fullmatch(str(answer))):
        return answers.mapped(number)
    return answers


def _without_worked_solutions(
    table: TaskTable, ranks: list[list[ColumnValues]], verifier: str
) -> list[list[ColumnValues]]:
    """Drop the columns of worked solutions that mark no answer, which only a copy would match."""
    first = ranks[0][0]
    if not first.mostly(_is_unmarked_solution):
        return ranks
    if verifier not in ("math", "numeric") and not first.name.startswith("solution"):
        return ranks  # to write a long text may be the task
    usable = _keep_columns(ranks, lambda column: not column.mostly(_is_unmarked_solution))
    if usable:
        return usable
    row = next(row for row, value in enumerate(first.values) if _is_unmarked_solution(value))
    raise table.refusal(
        f"the column {first.name} holds worked solutions with no marked final answer: {table.places[row]} "
        f"has {first.values[row]!r:.60}. Name the column of final answers with env.columns.answer=..., "
        "or have a model compare them, with env.name=qa, env.verifier=judge and env.judge."
    )


def _is_unmarked_solution(value: Any) -> bool:
    text = value[0] if isinstance(value, list) else value
    if not isinstance(text, str) or len(text) < 2 * WORKED_WORDS:
        return False
    tokens = text.split()
    words = [token for token in tokens if token.strip(".,").isalpha()]  # a long formula has few
    return len(tokens) >= WORKED_WORDS and 3 * len(words) >= WORKED_WORDS and not marked_answers(text)


def _is_marked_solution(value: Any) -> bool:
    return isinstance(value, str) and bool(marked_answers(value))


def _best_of_rank(table: TaskTable, rank: Sequence[ColumnValues]) -> ColumnValues:
    """The surest column of a rank. The file is refused if the others disagree with it."""
    if len(rank) == 1:
        return rank[0]
    # A bare answer is surer than one that has to be cut out of a solution.
    solutions = [column for column in rank if column.mostly(_is_marked_solution)]
    best, *others = [column for column in rank if column not in solutions] + solutions
    for other in others:
        rows = [
            row for row, pair in enumerate(zip(best.values, other.values, strict=True)) if None not in pair
        ]
        rows = evenly_sampled(rows, _COMPARED_ROWS)
        differing = [row for row in rows if _finals(best.values[row]).isdisjoint(_finals(other.values[row]))]
        allowed = MAX_DISAGREEMENT_WITH_SOLUTION if other in solutions else MAX_DISAGREEMENT
        if len(differing) > allowed * len(rows):
            raise table.undecided("answer", best, other, differing[0])
    return best


def _finals(value: Any) -> set[object]:
    """The final answers in a cell, each as a number if it is one, in a form that can be compared."""
    finals: set[object] = set()
    for answer in value if isinstance(value, list) else [value]:
        text = final_answer(str(answer))
        number = as_number(text)
        finals.add(normalise(text).replace(" ", "") if number is None else number)
    return finals


def _with_gaps_filled(best: ColumnValues, columns: Sequence[ColumnValues]) -> ColumnValues:
    """Take missing answers from a solution's box, or from the column that another source's rows have."""
    values = list(best.values)
    sources = best.sources
    for other in columns:
        if None not in values:
            break
        never_both = all(None in pair for pair in zip(best.values, other.values, strict=True))
        for row, value in enumerate(other.values):
            if values[row] is None and value is not None and (never_both or _is_marked_solution(value)):
                values[row] = value
                sources = tuple(dict.fromkeys([*sources, *other.sources]))
    return ColumnValues(values, sources)


def _with_aliases(table: TaskTable, answers: ColumnValues) -> ColumnValues:
    aliases = table.first(_ALIASES)
    if not aliases:
        return answers
    pairs = zip(answers.values, aliases.values, strict=True)
    values = [None if answer is None else any_of([answer, decoded(more)]) for answer, more in pairs]
    return ColumnValues(values, (*answers.sources, *aliases.sources))


def with_unanswerable(table: TaskTable, answers: ColumnValues) -> ColumnValues | None:
    """Answer `UNANSWERABLE` where the passage has no answer, as in SQuAD 2. None if no row is such."""
    flags = table.column("is_impossible")
    spans = table.column("answers.answer_start")
    sources = answers.sources
    impossible = []
    if flags:
        impossible = [str(flag).lower() == "true" for flag in flags.values]
        sources += flags.sources
    elif spans:
        impossible = [starts == [] for starts in spans.values]
    if not any(impossible):
        return None
    pairs = zip(answers.values, impossible, strict=True)
    return ColumnValues([UNANSWERABLE if is_impossible else value for value, is_impossible in pairs], sources)
