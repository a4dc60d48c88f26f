"""Groups tasks into kinds: by their labels, and in a file also by their answers and their wording."""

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
_SAMPLED_TASKS = 2000  # in which common words are looked for
_MAX_COMMON_WORDS = 500
_WORD = re.compile(r"[^\W\d]+|[-+*/=<>^%]")

Indices = list[int]  # of tasks


def are_from_a_file(tasks: Sequence[Task]) -> bool:
    return all(isinstance(task.data, FileRow) for task in tasks)


def labels_of(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Each task's value in each column that says what kind it is. A column of unique values says nothing."""
    present = {name for task in tasks for name in task.data}
    columns = {name: [str(task.data.get(name)) for task in tasks] for name in LABELS if name in present}
    return {name: values for name, values in columns.items() if 1 < len(set(values)) <= len(tasks) / 2}


def group_by_kind(tasks: Sequence[Task], texts: Sequence[str], members: Indices) -> list[Indices]:
    """Part `members` by kind, each in the given order, with like kinds side by side. Each task has a text."""
    features = list(labels_of(tasks).values())
    if not are_from_a_file(tasks):
        return _by_features(members, features)
    features += _unlisted_labels(tasks, features)
    # A file that mixes several sources has other columns filled for each.
    features.append([_filled_columns(task) for task in tasks])
    groups = _by_features(members, features)

    min_size = max(MIN_KIND, MIN_KIND_SHARE * len(members))
    common = _common_words(texts, members[:_SAMPLED_TASKS])
    word_ranks = {index: _ranks(texts[index], common) for index in members}
    groups = [part for group in groups for part in _by_wording(group, word_ranks, min_size)]

    answers = [str(task.data.get("answer")) for task in tasks]
    if len(set(answers)) > MAX_CLASSES:
        return groups
    return [part for group in groups for part in _by_features(group, [answers])]


def _filled_columns(task: Task) -> str:
    return " ".join(sorted(name for name, value in task.data.items() if value not in (None, "")))


def _unlisted_labels(tasks: Sequence[Task], known: Sequence[list[str]]) -> list[list[str]]:
    """Further labels: nested ones, such as verl's `extra_info.category`, then any column with few values."""
    labels = []
    candidates = []
    for column, field in _fields(tasks):
        values = [_label(task.data.get(column), field) for task in tasks]
        count = len(set(values))
        if field and field.lower() in LABELS and 1 < count <= len(tasks) / 2:
            labels.append(values)
        elif column != "answer" and 1 < count <= MAX_LABELS:
            candidates.append(values)
    for values in sorted(candidates, key=lambda values: len(set(values))):
        # The groups stay large enough to be parted by their wording too.
        combinations = len(set(zip(*known, *labels, values, strict=True)))
        if combinations * MIN_LABELLED <= len(tasks):
            labels.append(values)
    return labels


def _fields(tasks: Sequence[Task]) -> list[tuple[str, str]]:
    """The columns, each with an empty name or that of a field of its objects, which many tasks have."""
    counts = Counter(
        (column, str(field))
        for task in tasks
        for column, value in task.data.items()
        for field in (value if isinstance(value, dict) else [""])
    )
    return sorted(pair for pair, count in counts.items() if count >= MIN_KIND_SHARE * len(tasks))


def _label(value: object, field: str) -> str:
    if isinstance(value, dict):
        value = value.get(field)
    return str(value) if isinstance(value, str | int) else ""


def _by_features(members: Indices, features: Sequence[Sequence[str]]) -> list[Indices]:
    groups = defaultdict(list)
    for index in members:
        groups[tuple(values[index] for values in features)].append(index)
    return [groups[key] for key in sorted(groups)]


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _ranks(text: str, common: Mapping[str, int]) -> list[int]:
    """The ranks of the common words in a text, the commonest first."""
    return sorted(common[word] for word in _words(text) & common.keys()) if common else []


def _common_words(texts: Sequence[str], sample: Indices) -> dict[str, int]:
    """The words that many tasks have, but not all, each with its rank from 1."""
    tasks_with = defaultdict(list)
    for index in sample:
        for word in _words(texts[index]):
            tasks_with[word].append(index)
    min_count = max(MIN_KIND, MIN_KIND_SHARE * len(sample))
    common = sorted(word for word, indices in tasks_with.items() if min_count <= len(indices) < len(sample))
    # Of a template's words, which always come together, one stands for all.
    distinct = {tuple(tasks_with[word]): word for word in common}
    counts = Counter({word: len(indices) for indices, word in distinct.items()})
    return {word: rank for rank, (word, _) in enumerate(counts.most_common(_MAX_COMMON_WORDS), 1)}


def _by_wording(
    group: Indices, word_ranks: dict[int, list[int]], min_size: float, depth: int = 0
) -> Iterator[Indices]:
    """Part tasks by their commonest word, then by the next, for as long as enough of them share one."""
    parts = defaultdict(list)
    for index in group:
        if depth < len(word_ranks[index]):
            parts[word_ranks[index][depth]].append(index)
    large_parts = [part for _, part in sorted(parts.items()) if len(part) >= min_size]
    for part in large_parts:
        yield from _by_wording(part, word_ranks, min_size, depth + 1)
    taken = {index for part in large_parts for index in part}
    rest = [index for index in group if index not in taken]
    if rest:
        yield rest
