"""Which column holds the final answer, and what the right answers in it are."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.envs.files.columns import Found, Table, decoded, is_empty
from sapwood.envs.files.rows import plain_name
from sapwood.verifiers.answers import final_answer, normalise
from sapwood.verifiers.extraction import as_number, marked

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
_IN_PARTS = re.compile("multi.?span|^list", re.I)
_INNER = ("target", "text", "value", "answer", "spans", "number", "aliases")  # fields of an answer


def find_answers(table: Table, verifier: str, replies: Found | None) -> Found | None:
    """`replies` are the last turns of the file's conversations, if it holds any."""
    if chosen := table.chosen("answer"):
        return chosen.mapped(_right_answers)
    others = [name for name in table.names if _NAMED_AN_ANSWER.fullmatch(name) and name not in NAMES]
    others = [name for name in others if not _ABOUT_AN_ANSWER.search(name) and name not in _ALIASES]
    ranks = [[found.mapped(_right_answers) for found in table.each(rank)] for rank in (*RANKS, others)]
    ranks = [[found for found in rank if found.filled] for rank in [*ranks, [replies] if replies else []]]
    everything = [found for rank in ranks for found in rank]
    if not everything:
        return None
    if verifier != "judge":
        ranks = _without_workings(table, ranks, verifier)
    best = _agreed(table, next(rank for rank in ranks if rank))
    best = _without_nouns(_with_gaps_filled(best, everything))
    return _with_aliases(table, _with_all_spans(table, best))


def _without_nouns(answers: Found) -> Found:
    """ASDiv writes "15 (balls)"."""
    if not answers.mostly(lambda answer: _COUNT_OF_THINGS.fullmatch(str(answer))):
        return answers
    return answers.mapped(
        lambda answer: match[1] if (match := _COUNT_OF_THINGS.fullmatch(str(answer))) else answer
    )


def _with_all_spans(table: Table, answers: Found) -> Found:
    """Where the file says that a list is the parts of one answer, none of them is right alone."""
    kinds, stored = table.column("answer_type"), table.column(answers.name)
    if not kinds or not stored:
        return answers
    values = [
        ", ".join(map(str, parts)) if isinstance(parts, list) and _IN_PARTS.search(str(kind)) else answer
        for answer, parts, kind in zip(answers.values, stored.values, kinds.values, strict=True)
    ]
    return Found(values, answers.sources)


def _without_workings(table: Table, ranks: list[list[Found]], verifier: str) -> list[list[Found]]:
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
    return len(text.split()) >= WORKED_WORDS and 3 * len(words) >= WORKED_WORDS and not marked(text)


def _is_marked_working(value: Any) -> bool:
    return isinstance(value, str) and bool(marked(value))


def _agreed(table: Table, rank: Sequence[Found]) -> Found:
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


def _with_gaps_filled(best: Found, everything: Sequence[Found]) -> Found:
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
    return Found(values, sources)


def _with_aliases(table: Table, answers: Found) -> Found:
    if not (aliases := table.first(_ALIASES)):
        return answers
    pairs = zip(answers.values, aliases.values, strict=True)
    values = [None if ours is None else _right_answers([ours, decoded(more)]) for ours, more in pairs]
    return Found(values, (*answers.sources, *aliases.sources))


def with_unanswerable(table: Table, answers: Found) -> Found | None:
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
    return Found(values, (*answers.sources, *(flags.sources if flags else ())))


def _right_answers(value: Any) -> Any:
    """One answer, or a list of which any is right."""
    if isinstance(value, str):
        listed = decoded(value)
        # Only quoted texts are a list of answers: [1, 2] may be an interval.
        if not (listed and isinstance(listed, list) and all(isinstance(one, str) for one in listed)):
            return value
        value = listed
    if isinstance(value, list) and len(value) > 1 and all(isinstance(one, int | float) for one in value):
        return value
    answers: list[Any] = []
    for one in _flattened(value):
        if one not in answers:
            answers.append(one)
    return answers[0] if len(answers) == 1 else answers or None


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [one for part in value for one in _flattened(part)]
    if isinstance(value, Mapping):
        fields = {plain_name(str(name)): inner for name, inner in value.items()}
        if not fields.keys() & set(_INNER):
            return [value]  # the verifier asks for the name of its field
        names = [name for name in _INNER if _flattened(fields.get(name))]
        return [one for name in names if name in (names[0], "aliases") for one in _flattened(fields[name])]
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, float) and value.is_integer():
        return [int(value)]
    return [] if is_empty(value) else [value]
