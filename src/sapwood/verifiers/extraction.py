"""Finding the final answer in a reply. A reply that offers several gets none of them."""

import re
from fractions import Fraction

MAX_ANSWER = 1000
TAIL = 20_000

_BLANK = re.compile(r"\\phantom\{[^{}]*\}")  # a box to fill in, as a question may have
_HEADING = r"[ *]*(?:[^\W\d]|\d+[.)] ).*\n\s*\S"  # in Markdown, which also begins with ####
_MARKER = re.compile(
    rf"####(?!#|{_HEADING})|(?<![^\n])A:|<answer>|\banswer\b[*_ ]*(?:is\b|would be\b|will be\b|[:=]):?", re.I
)
# What parts thousands and nothing else. A plain comma may also part the items of a list.
THOUSANDS = r"(?: ?\{,\}(?:\\!)? ?|, ?(?:\\! ?)+|(?<!,) ?\\[,;: ] ?|[~\u2009\u202f\xa0])"
_DIGITS = rf"(?:\d{{1,3}}(?:(?:,|{THOUSANDS})\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SIGNS = r"(?:\\?[$€£¥₹]\s?)?"
NUMBER = re.compile(
    rf"(?:(?<![\w)])(?P<sign>[-\u2212]))?{_SIGNS}(?<![\w.])(?P<minus>(?<=[$€£¥₹])-)?"
    rf"(?P<digits>{_DIGITS})(?P<exponent>[eE][-+]?\d{{1,3}}\b)?(?:/(?P<divisor>\d+)\b)?"
)
# An exclamation mark may also be a factorial, or LaTeX's negative space.
_SENTENCE_END = re.compile(r"(?<=[.?])\s+|(?<=!)(?<!\\!)\s++(?![-+/=\\)}])|\n+")
_EQUALS = re.compile(r"(?<![<>!])=")
_RELATION = r"\s*(?:[<>]=?|!=|[≤≥≠⩽⩾])\s*"
_VARIABLE_BEFORE = re.compile(rf"(?<![<>/a-zA-Z])[a-zA-Z][)|]?{_RELATION}$")  # and no tag, such as <b>
_VARIABLE_AFTER = re.compile(rf"{_RELATION}[a-zA-Z]\b(?!>)")
_JOINS_ALTERNATIVES = re.compile(r"[^\w=+*/×^-]*(?:and|to)?[^\w=+*/×^-]*|[^=]*\b(?:or|maybe|perhaps)\b[^=]*")  # noqa: RUF001
_LEADING_NUMBER = re.compile(r"\W*(?:(?:about|approximately|exactly|text)\W+)?\d")
_STARTS_A_REASON = re.compile(r"\b(?:because|since|as|which|given)\b| \(")


def boxed(text: str) -> list[str]:
    """The contents of every \\boxed{...}, with their nested braces."""
    contents = []
    for opening in re.finditer(r"\\(?:boxed|fbox)\s*\{", text):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[opening.end() : opening.end() + MAX_ANSWER]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                contents.append(text[opening.end() : opening.end() + brace.start()].strip())
                break
    return [content for content in contents if content and not _BLANK.fullmatch(content)]


def marked_answers(text: str) -> list[str]:
    """What the text itself calls its answer: every box, or else the sentence after each marker."""
    text = text[-TAIL:]
    if boxes := boxed(text):
        return boxes
    markers = list(_MARKER.finditer(text))
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    spans = [
        text[marker.end() : end].partition("</answer>")[0] for marker, end in zip(markers, ends, strict=False)
    ]
    return [span[:MAX_ANSWER] for span in (span.strip(" \n*_").partition("\n")[0] for span in spans) if span]


def final_numbers(text: str) -> list[Fraction]:
    """Each different number that the reply offers as its answer."""
    spans = [span for span in marked_answers(text) if not _starts_the_working(span)]
    offered = [value for span in spans for value in _offered(first_sentence(span), marked=True)]
    if not offered:
        sentences = [part for part in _SENTENCE_END.split(text[-TAIL:]) if NUMBER.search(part)]
        offered = _offered(sentences[-1], marked=False) if sentences else []
        bare = [part for part in sentences[-2:] if NUMBER.fullmatch(part.strip(" .?"))]
        if len(bare) == 2:  # a column of guesses
            offered += _offered(bare[0], marked=False)
    return list(dict.fromkeys(offered))


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing more."""
    text = text.strip(" \n*$").removeprefix("+")
    match = NUMBER.fullmatch(text.removesuffix(".").removesuffix("%").rstrip("\\$ "))
    return _value(match) if match else None


def _starts_the_working(span: str) -> bool:
    first = first_sentence(span)
    return "=" in first and bool(NUMBER.search(span, len(first)))


def _offered(sentence: str, *, marked: bool) -> list[Fraction]:
    """A number straight after a marker counts, and otherwise the last; with it, any listed beside it."""
    if NUMBER.search(claim := _STARTS_A_REASON.split(sentence)[0]) and marked:
        sentence = claim
    if NUMBER.search(result := _EQUALS.split(sentence)[-1]) and not re.search(r"\bor\b", sentence):
        sentence = result
    leads = marked and _LEADING_NUMBER.match(sentence)
    numbers = list(NUMBER.finditer(sentence))[:: 1 if leads else -1]
    chosen = numbers[:1]
    for number in numbers[1:]:
        left, right = sorted((chosen[-1], number), key=re.Match.start)
        if not _JOINS_ALTERNATIVES.fullmatch(sentence[left.end() : right.start()][:100]):
            break
        chosen.append(number)
    if any(map(_is_bound, chosen)):
        return []
    return [value for number in chosen if (value := _value(number)) is not None]


def _is_bound(number: re.Match[str]) -> bool:
    """As the 3 of x < 3."""
    before = number.string[max(0, number.start() - 20) : number.start()]
    return bool(_VARIABLE_BEFORE.search(before) or _VARIABLE_AFTER.match(number.string, number.end()))


def _value(number: re.Match[str]) -> Fraction | None:
    try:
        value = Fraction(re.sub(r"[^\d.]", "", number["digits"]) + (number["exponent"] or ""))
        return value / int(number["divisor"] or 1) * (-1 if number["sign"] or number["minus"] else 1)
    except (ValueError, ZeroDivisionError):  # more digits than Python converts, or 1/0
        return None
