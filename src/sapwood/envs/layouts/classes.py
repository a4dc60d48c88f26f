"""Files with no question, whose task is to give a text its class, or to say what follows from premises."""

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded

MAX_CLASSES = 20
_FIELDS = (
    ("premise", "hypothesis"),
    ("premises", "hypothesis"),
    ("premises", "conclusion"),
    ("context", "hypothesis"),
    ("sentence1", "sentence2"),
    ("evidence", "claim"),
    ("text",),
    ("sentence",),
    ("claim",),
)
_LABELS = ("label_text", "gold_label", "label", "answer", "class", "category", "sentiment")


def classification(table: TaskTable) -> dict[str, ColumnValues]:
    """Empty unless the classes have names, as a number does not tell the model what it stands for."""
    fields = next((found for names in _FIELDS if len(found := table.each(names)) == len(names)), None)
    chosen = table.chosen("answer")
    labels = next(filter(_are_classes, [chosen] if chosen else table.each(_LABELS)), None)
    if not fields or not labels:
        return {}
    labels = labels.mapped(str.strip).mapped(
        lambda label: None if label == "-" else label
    )  # SNLI's undecided
    request = f"Answer with one of: {', '.join(sorted(set(labels.filled)))}."
    questions = []
    for values in zip(*(field.values for field in fields), strict=True):
        lines = [
            f"{one.name.capitalize()}: {_text(value)}" for one, value in zip(fields, values, strict=True)
        ]
        questions.append(None if None in values else "\n".join([*lines, "", request]))
    return {"question": ColumnValues(questions, tuple(field.name for field in fields)), "answer": labels}


def _are_classes(column: ColumnValues) -> bool:
    if not all(isinstance(label, str) for label in column.filled):
        return False
    names = {label.strip() for label in column.filled} - {"-"}
    are_words = all(any(map(str.isalpha, name)) for name in names)
    return are_words and 1 < len(names) <= min(MAX_CLASSES, len(column.filled) / 2)


def _text(value: object) -> str:
    listed = decoded(value)
    return "\n".join(str(line).strip() for line in listed) if isinstance(listed, list) else str(value)
