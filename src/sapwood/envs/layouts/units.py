"""Finds the unit that a numeric answer is in, and tells it from the unit of a course."""

import re

from sapwood.envs.files.columns import ColumnValues, TaskTable, is_majority

_OF_A_COURSE = re.compile(r"(?:unit|chapter|module|lesson|week)\b.*|[\d.]+|\d+\W+\w{4,}.*", re.I)
_SYMBOLS = re.compile(r"[\\/^$%°€£¥²³]|^\w{1,3}(?:[ .·*]+\w{1,3})*\.?$")
_MEASURES = re.compile(
    r"\b(?:(?:kilo|centi|milli|micro|nano|mega|giga)?"
    r"(?:met(?:er|re)|gram|lit(?:er|re)|second|joule|watt|volt|newton|pascal|amp(?:ere)?|ohm|hertz|byte|mole"
    r"|calorie|coulomb|farad|tesla)|minute|hour|day|week|month|year|inch|foot|feet|yard|mile|pound|ounce|ton"
    r"|tonne|gallon|degree|radian|kelvin|celsius|fahrenheit|dollar|euro|cent|percent|thousand|million|billion"
    r"|kcal|mmol|mmhg|torr)(?:e?s)?\b",
    re.I,
)


def find_units(table: TaskTable, questions: ColumnValues, answers: ColumnValues) -> ColumnValues | None:
    """The unit of each row's answer, if the file has a column of them."""
    if "unit" in table.mapping:
        return table.chosen("unit")
    units = table.first(("unit", "answer_unit", "scale"))
    if not units or not answers.mostly(lambda answer: re.search(r"\d", str(answer))):
        return None
    if units.name == "answer_unit":
        return units
    units = units.mapped(lambda unit: str(unit).strip())
    if units.mostly(_OF_A_COURSE.fullmatch):
        return None
    pairs = zip(units.values, questions.values, strict=True)
    unknown = [unit for unit, question in pairs if unit and not _is_a_measure(unit, str(question))]
    if not is_majority(len(unknown), len(units.filled)):
        return units
    if all(unit[0].isupper() for unit in unknown):  # titles
        return None
    raise table.refusal(
        f"the column {units.name} may hold the unit of the answer or the topic of the question: it has "
        f"{unknown[0]!r:.40}. Set env.columns.unit={units.name} or env.columns.unit=none."
    )


def _is_a_measure(unit: str, question: str) -> bool:
    is_counted = unit.islower() and unit in question.lower()  # as in "How many stickers?"
    return is_counted or bool(_SYMBOLS.search(unit) or _MEASURES.search(unit))
