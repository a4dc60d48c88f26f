"""The formulas that a reply offers as its answer, in a spelling that `math-verify` reads."""

import re

from sapwood.verifiers.extraction import (
    MAX_ANSWER,
    TAIL,
    THOUSANDS,
    as_number,
    boxed,
    first_sentence,
    marked_answers,
)

# Signs of more than a number: a LaTeX command that is no mere markup, a power, a root, π, or a product such
# as 2x.
_SYMBOLS = re.compile(r"\\(?![$%,! ]|text|mbox|mathrm|[()\[\]])|[\^√π]|\d[a-z]\b")
# What may stand around a plain number: markup for text, spaces, braces, and words such as a unit.
_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf)|\\[,;:! ]|[{}]|(?<!\\)\b[^\W\d_]{3,}\b\.?")
_INLINE_MATH = re.compile(r"(?<!\\)\$+([^$]+)\$|\\[(\[](.+?)\\[)\]]")
_GROUPED = re.compile(rf"(?<![\d.])\d{{1,3}}(?:{THOUSANDS}\d{{3}})+(?!\d)")
_SPACED = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)? ?(?:\||:|\\mid) ?(.+)\\\}")
# Each pattern, with what the library reads in its place. They are applied in order.
_SPELLINGS = {
    r"(?<!\\)\$|(?<!\\)\\[()\[\]]|\\(?:left|right)(?=\\[{}])": "",
    "√": r"\\sqrt ",
    "π": r"\\pi ",
    "∞": r"\\infty ",
    "\u2212": "-",
    "\u00d7": r"\\times ",
    "\u222a": r"\\cup ",
    r"[≤⩽]|<=|\\leqslant": r"\\le ",
    r"[≥⩾]|>=|\\geqslant": r"\\ge ",
    "≠": r"\\ne ",
    r"\\(?:lor|vee)(?![a-z])": " or ",
    r"\\(?:land|wedge)(?![a-z])": " and ",
    r"(\\[dt]?frac|\\sqrt) ?(\\(?:pi|theta|alpha))(?![a-z]) ?": r"\1{\2}",
    r"\s+": " ",
}


def offered_in(reply: str) -> list[str]:
    """Return each distinct formula that the reply offers: its boxes, its marked answers or its last line."""
    spans = boxed(reply[-TAIL:])
    if not spans:
        lines = marked_answers(reply) or reply[-TAIL:].strip().splitlines()[-1:]
        spans = [_without_words(line) for line in lines]
    return list(dict.fromkeys(map(tidied, spans)))


def tidied(formula: str) -> str:
    """Respell a formula, without separators of thousands, a final full stop and set-builder notation."""
    for pattern, replacement in _SPELLINGS.items():
        formula = re.sub(pattern, replacement, formula)
    formula = _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), formula)
    formula = re.sub(r"(?<!\\right)\.$", "", formula.strip()).strip()
    if _SPACED.fullmatch(formula):
        return formula.replace(" ", "")
    set_builder = _SET_BUILDER.fullmatch(formula)
    return set_builder[1].strip() if set_builder else formula


def needs_algebra(reply: str) -> bool:
    """Return whether the reply's answer is more than a number among words."""
    boxes = boxed(reply[-TAIL:])
    if boxes:
        return any(_is_more_than_a_number(tidied(box)) for box in boxes)
    return any(_SYMBOLS.search(span.rpartition("=")[2]) for span in offered_in(reply))


def with_tidied_boxes(reply: str) -> str:
    """Return the text to read a reply's numbers from: its boxes, tidied, or all of it if it has none."""
    boxes = boxed(reply[-TAIL:])
    return " ".join(rf"\boxed{{{tidied(box)}}}" for box in boxes) or reply


def _is_more_than_a_number(formula: str) -> bool:
    bare = _WORDS.sub(" ", formula.rpartition("=")[2]).strip()
    return bool(bare) and as_number(bare) is None


def _without_words(span: str) -> str:
    """Return the one formula that the first sentence sets off as mathematics, or else that sentence."""
    sentence = first_sentence(span)[:MAX_ANSWER]
    inline = {dollars or brackets for dollars, brackets in _INLINE_MATH.findall(sentence)}
    return inline.pop() if len(inline) == 1 else sentence
