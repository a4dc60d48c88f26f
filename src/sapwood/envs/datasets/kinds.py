"""The kinds of task in a set: by their labels, and in a file also by their answers and their wording."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sapwood.core.task import FileRow, Task

# The first ones part the tasks first.
LABELS = (
    "data_source",
    "kind",
    "task",
    "task_type",
    "task_name",
    "ability",
    "dataset",
    "subset",
    "source",
    "domain",
    "category",
    "subject",
    "topic",
    "type",
    "question_type",
    "problem_type",
    "language",
    "db_id",
    "level",
    "difficulty",
)
MIN_KIND = 5  # tasks that share a wording
MIN_KIND_SHARE = 0.02
MAX_CLASSES = 10  # so few different answers are the classes of a classification
MAX_LABELS = 20  # different values in a column of an unknown name that tells kinds
MIN_LABELLED = 10  # tasks for each combination of labels, on average
_SAMPLE = 2000
_MAX_COMMON_WORDS = 500
_WORD = re.compile(r"[^\W\d]+|[-+*/=<>^%]")

Group = list[int]  # indices of tasks


def are_from_a_file(tasks: Sequence[Task]) -> bool:
    return all(isinstance(task.data, FileRow) for task in tasks)


def labels_of(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Each task's value in each column that says what kind it is. A column of unique values says nothing."""
    present = {name for task in tasks for name in task.data}
    columns = {name: [str(task.data.get(name)) for task in tasks] for name in LABELS if name in present}
    return {name: values for name, values in columns.items() if 1 < len(set(values)) <= len(tasks) / 2}


def kinds(tasks: Sequence[Task], texts: Sequence[str], members: Group) -> list[Group]:
    """`members` by kind, each in the given order, with like kinds side by side. Each task has a text."""
    features = list(labels_of(tasks).values())
    if not are_from_a_file(tasks):
        return _by_features(members, features)
    features += _unlisted_labels(tasks, features)
    filled = [" ".join(sorted(k for k, v in task.data.items() if v not in (None, ""))) for task in tasks]
    answers = [str(task.data.get("answer")) for task in tasks]
    least = max(MIN_KIND, MIN_KIND_SHARE * len(members))
    common = _common_words(texts, members[:_SAMPLE])
    words = {index: _ranks(texts[index], common) for index in members}
    groups = _by_features(members, [*features, filled])
    groups = [part for group in groups for part in _by_wording(group, words, least)]
    if len(set(answers)) > MAX_CLASSES:
        return groups
    return [part for group in groups for part in _by_features(group, [answers])]


def _unlisted_labels(tasks: Sequence[Task], known: Sequence[list[str]]) -> list[list[str]]:
    """Nested ones, such as verl's `extra_info.category`, and then any column with few values."""
    named, others = [], []
    for outer, inner in _fields(tasks):
        values = [_label(task.data.get(outer), inner) for task in tasks]
        count = len(set(values))
        if inner and inner.lower() in LABELS and 1 < count <= len(tasks) / 2:
            named.append(values)
        elif outer != "answer" and 1 < count <= MAX_LABELS:
            others.append(values)
    for values in sorted(others, key=lambda values: len(set(values))):
        # The groups stay large enough to be parted by their wording too.
        if len(set(zip(*known, *named, values, strict=True))) * MIN_LABELLED <= len(tasks):
            named.append(values)
    return named


def _fields(tasks: Sequence[Task]) -> list[tuple[str, str]]:
    """The columns, each with an empty name or that of a field of its objects, which many tasks have."""
    counts = Counter(
        (outer, str(inner))
        for task in tasks
        for outer, value in task.data.items()
        for inner in (value if isinstance(value, dict) else [""])
    )
    return sorted(field for field, count in counts.items() if count >= MIN_KIND_SHARE * len(tasks))


def _label(value: object, inner: str) -> str:
    if isinstance(value, dict):
        value = value.get(inner)
    return str(value) if isinstance(value, str | int) else ""


def _by_features(members: Group, features: Sequence[Sequence[str]]) -> list[Group]:
    groups = defaultdict(list)
    for index in members:
        groups[tuple(values[index] for values in features)].append(index)
    return [groups[key] for key in sorted(groups)]


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _ranks(text: str, common: Mapping[str, int]) -> list[int]:
    return sorted(common[word] for word in _words(text) & common.keys()) if common else []


def _common_words(texts: Sequence[str], sample: Group) -> dict[str, int]:
    """Each with its rank from 1. Of a template's words, which always come together, one stands for all."""
    having = defaultdict(list)
    for index in sample:
        for word in _words(texts[index]):
            having[word].append(index)
    least = max(MIN_KIND, MIN_KIND_SHARE * len(sample))
    common = sorted(word for word, indices in having.items() if least <= len(indices) < len(sample))
    distinct = {tuple(having[word]): word for word in common}
    counts = Counter({word: len(indices) for indices, word in distinct.items()})
    return {word: rank for rank, (word, _) in enumerate(counts.most_common(_MAX_COMMON_WORDS), 1)}


def _by_wording(group: Group, words: dict[int, list[int]], least: float, depth: int = 0) -> Iterator[Group]:
    """Parted by their commonest word, then by the next, for as long as enough tasks share them."""
    parts = defaultdict(list)
    for index in group:
        parts[words[index][depth] if depth < len(words[index]) else 0].append(index)
    large = {rank: part for rank, part in sorted(parts.items()) if rank and len(part) >= least}
    for part in large.values():
        yield from _by_wording(part, words, least, depth + 1)
    taken = {index for part in large.values() for index in part}
    if rest := [index for index in group if index not in taken]:
        yield rest
