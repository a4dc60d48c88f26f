"""Which column holds the final answer."""

import re
from collections.abc import Sequence
from typing import Any

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded
from sapwood.envs.layouts.accepted import any_of, as_a_whole, right_answers, with_lists_settled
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
MAX_DISAGREEMENT = 0.1
_COMPARED_ROWS = 200
_ALIASES = ("answer_aliases", "aliases", "acceptable_answers", "alternative_answers")
_NAMED_AN_ANSWER = re.compile(r"(?:answer|gold|gt|true|correct|expected)_\w+|\w+_(?:answers?|label)")
_ABOUT_AN_ANSWER = re.compile(  # or a model's, or a wrong one
    r"type|_ids?$|start|_end|form|unit|info|expla|reason|source|^(is|has|num)_"
    r"|model|pred|generat|llm|gpt|incorrect|wrong"
)
_COUNT_OF_THINGS = re.compile(r"(-?[\d.,/]+) \([^\d()]+\)")


def find_answers(table: TaskTable, verifier: str, replies: ColumnValues | None) -> ColumnValues | None:
    """`replies` are the last turns of the file's conversations, if it holds any."""
    if chosen := table.chosen("answer_whole"):
        return chosen.mapped(as_a_whole)
    if chosen := table.chosen("answer_any_of"):
        return chosen.mapped(decoded).mapped(any_of)
    if chosen := table.chosen("answer"):
        return with_lists_settled(table, right_answers(chosen), verifier)
    others = [name for name in table.names if _NAMED_AN_ANSWER.fullmatch(name) and name not in NAMES]
    others = [name for name in others if not _ABOUT_AN_ANSWER.search(name) and name not in _ALIASES]
    ranks = [[right_answers(found) for found in table.each(rank)] for rank in (*RANKS, others)]
    ranks = [[found for found in rank if found.filled] for rank in [*ranks, [replies] if replies else []]]
    everything = [found for rank in ranks for found in rank]
    if not everything:
        return None
    if verifier != "judge":
        ranks = _without_workings(table, ranks, verifier)
    best = _agreed(table, next(rank for rank in ranks if rank))
    if all(str(answer) == WITHHELD for answer in best.filled) and best.name == "label":
        raise table.refusal(
            f"every label is {WITHHELD}, so its answers are withheld. Use a file with answers."
        )
    best = with_lists_settled(table, best, verifier)
    best = _without_nouns(_with_gaps_filled(best, everything))
    return _with_aliases(table, best)


def _without_nouns(answers: ColumnValues) -> ColumnValues:
    """ASDiv writes "15 (balls)"."""
    if not answers.mostly(lambda answer: _COUNT_OF_THINGS.fullmatch(str(answer))):
        return answers
    return answers.mapped(
        lambda answer: match[1] if (match := _COUNT_OF_THINGS.fullmatch(str(answer))) else answer
    )


def _without_workings(
    table: TaskTable, ranks: list[list[ColumnValues]], verifier: str
) -> list[list[ColumnValues]]:
    """A worked solution with no marked answer can be matched by nothing but a copy of it."""
    is_maths = verifier in ("math", "numeric")
    first = next(rank for rank in ranks if rank)[0]
    if not first.mostly(_is_unmarked_working):
        return ranks
    usable = [[found for found in rank if not found.mostly(_is_unmarked_working)] for rank in ranks]
    is_working = is_maths or first.name.startswith("solution")
    if not is_working:  # to write a long text may be the task
        return ranks
    if any(usable):
        return usable
    row = next(row for row, value in enumerate(first.values) if _is_unmarked_working(value))
    raise table.refusal(
        f"the column {first.name} holds worked solutions with no marked final answer: {table.places[row]} "
        f"has {first.values[row]!r:.60}. Name the column of final answers with env.columns.answer=..., "
        "or have a model compare them, with env.name=qa, env.verifier=judge and env.judge."
    )


def _is_unmarked_working(value: Any) -> bool:
    text = value[0] if isinstance(value, list) else value
    if not isinstance(text, str) or len(text) < 2 * WORKED_WORDS:
        return False
    words = [word for word in text.split() if word.strip(".,").isalpha()]
    return len(text.split()) >= WORKED_WORDS and 3 * len(words) >= WORKED_WORDS and not marked_answers(text)


def _is_marked_working(value: Any) -> bool:
    return isinstance(value, str) and bool(marked_answers(value))


def _agreed(table: TaskTable, rank: Sequence[ColumnValues]) -> ColumnValues:
    """A bare answer is surer than one that has to be cut out of a solution."""
    if len(rank) == 1:
        return rank[0]
    worked = [found for found in rank if found.mostly(_is_marked_working)]
    best, *others = [found for found in rank if found not in worked] + worked
    for other in others:
        pairs = enumerate(zip(best.values, other.values, strict=True))
        both = [(row, ours, theirs) for row, (ours, theirs) in pairs if None not in (ours, theirs)]
        both = both[:: len(both) // _COMPARED_ROWS + 1]
        differing = [row for row, ours, theirs in both if not _finals(ours) & _finals(theirs)]
        allowed = 0.5 if other in worked else MAX_DISAGREEMENT  # there, one answer has many spellings
        if len(differing) > allowed * len(both):
            raise table.undecided("answer", best, other, differing[0])
    return best


def _finals(value: Any) -> set[object]:
    texts = [final_answer(str(one)) for one in (value if isinstance(value, list) else [value])]
    return {
        normalise(text).replace(" ", "") if as_number(text) is None else as_number(text) for text in texts
    }


def _with_gaps_filled(best: ColumnValues, everything: Sequence[ColumnValues]) -> ColumnValues:
    """From a solution's box, or from the column that another source's rows have in its place."""
    values, sources = list(best.values), best.sources
    for other in everything:
        if None not in values:
            break
        is_apart = all(None in pair for pair in zip(best.values, other.values, strict=True))
        for row, value in enumerate(other.values):
            if values[row] is None and value is not None and (is_apart or _is_marked_working(value)):
                values[row] = value
                sources = tuple(dict.fromkeys([*sources, *other.sources]))
    return ColumnValues(values, sources)


def _with_aliases(table: TaskTable, answers: ColumnValues) -> ColumnValues:
    if not (aliases := table.first(_ALIASES)):
        return answers
    pairs = zip(answers.values, aliases.values, strict=True)
    values = [None if ours is None else any_of([ours, decoded(more)]) for ours, more in pairs]
    return ColumnValues(values, (*answers.sources, *aliases.sources))


def with_unanswerable(table: TaskTable, answers: ColumnValues) -> ColumnValues | None:
    """As in SQuAD 2, where no answer means that the passage has none. None if the file is not such."""
    flags = table.column("is_impossible")
    spans = table.column("answers.answer_start")
    if flags:
        impossible = [str(flag).lower() == "true" for flag in flags.values]
    else:
        impossible = [starts == [] for starts in spans.values] if spans else []
    if not any(impossible):
        return None
    pairs = zip(answers.values, impossible, strict=True)
    values = [UNANSWERABLE if is_impossible else value for value, is_impossible in pairs]
    return ColumnValues(values, (*answers.sources, *(flags.sources if flags else ())))
