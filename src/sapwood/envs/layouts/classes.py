"""The layout of files with no question, whose task is to classify a text or to judge an inference."""

from sapwood.envs.files.columns import ColumnValues, TaskTable, decoded

MAX_CLASSES = 20
# The columns that may make up the text, of which the first complete set counts.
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
_UNDECIDED = "-"  # SNLI's label where its annotators disagreed


def classification(table: TaskTable) -> dict[str, ColumnValues]:
    """A question and an answer for each row, or nothing if the file is no classification."""
    fields = _text_fields(table)
    chosen = table.chosen("answer")
    label_columns = list(filter(_are_classes, [chosen] if chosen else table.each(_LABELS)))
    if not fields or not label_columns:
        return {}
    labels = label_columns[0].mapped(str.strip)
    labels = labels.mapped(lambda label: None if label == _UNDECIDED else label)
    request = f"Answer with one of: {', '.join(sorted(set(labels.filled)))}."
    questions = []
    for values in zip(*(field.values for field in fields), strict=True):
        pairs = zip(fields, values, strict=True)
        lines = [f"{field.name.capitalize()}: {_text(value)}" for field, value in pairs]
        questions.append(None if None in values else "\n".join([*lines, "", request]))
    return {"question": ColumnValues(questions, tuple(field.name for field in fields)), "answer": labels}


def _text_fields(table: TaskTable) -> list[ColumnValues]:
    for names in _FIELDS:
        columns = table.each(names)
        if len(columns) == len(names):
            return columns
    return []


def _are_classes(column: ColumnValues) -> bool:
    """Whether the column holds a few names of classes."""
    # A number would not tell the model what it stands for.
    if not all(isinstance(label, str) for label in column.filled):
        return False
    names = {label.strip() for label in column.filled} - {_UNDECIDED}
    are_words = all(any(map(str.isalpha, name)) for name in names)
    return are_words and 1 < len(names) <= min(MAX_CLASSES, len(column.filled) / 2)


def _text(value: object) -> str:
    lines = decoded(value)
    return "\n".join(str(line).strip() for line in lines) if isinstance(lines, list) else str(value)
