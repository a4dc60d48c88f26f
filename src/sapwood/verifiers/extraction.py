"""Finding the final answer in a reply. A reply that offers several gets none of them."""

import re
from fractions import Fraction

MAX_ANSWER = 1000  # characters
TAIL = 20_000  # an answer is looked for in so many characters at a reply's end

_BLANK = re.compile(r"\\phantom\{[^{}]*\}")  # a box to fill in, as a question may have
_HEADING = r"[ *]*(?:[^\W\d]|\d+[.)] ).*\n\s*\S"  # in Markdown, which also begins with ####
# What may stand before an answer: "####", "A:" at the start of a line, a tag, or "answer is" and the like.
_MARKER = re.compile(
    rf"####(?!#|{_HEADING})|(?<![^\n])A:|<answer>|\banswer\b[*_ ]*(?:is\b|would be\b|will be\b|[:=]):?", re.I
)
# What parts thousands and nothing else. A plain comma may also part the items of a list.
THOUSANDS = r"(?: ?\{,\}(?:\\!)? ?|, ?(?:\\! ?)+|(?<!,) ?\\[,;: ] ?|[~\u2009\u202f\xa0])"
_DIGITS = rf"(?:\d{{1,3}}(?:(?:,|{THOUSANDS})\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SIGNS = r"(?:\\?[$€£¥₹]\s?)?"
# A minus counts only if no word or closing bracket is before it, so 5-3 holds no -3.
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
# The text between two numbers that are both offered, as in "3, 4", "3 to 4" and "3 or maybe 4".
_JOINS_ALTERNATIVES = re.compile(r"[^\w=+*/×^-]*(?:and|to)?[^\w=+*/×^-]*|[^=]*\b(?:or|maybe|perhaps)\b[^=]*")  # noqa: RUF001
_LEADING_NUMBER = re.compile(r"\W*(?:(?:about|approximately|exactly|text)\W+)?\d")
_STARTS_A_REASON = re.compile(r"\b(?:because|since|as|which|given)\b| \(")
_MAX_JOINING_TEXT = 100  # characters between two numbers that are read, to see if they are alternatives
_MAX_RELATION_TEXT = 20  # characters before a number that are read, to see if it is a bound


def boxed(text: str) -> list[str]:
    """Return the contents of every \\boxed{...}, with their nested braces."""
    contents = []
    for opening in re.finditer(r"\\(?:boxed|fbox)\s*\{", text):
        rest = text[opening.end() : opening.end() + MAX_ANSWER]
        depth = 1
        for token in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is matched whole, and so skipped
            if token[0] == "{":
                depth += 1
            elif token[0] == "}":
                depth -= 1
            if depth == 0:
                contents.append(rest[: token.start()].strip())
                break
    return [content for content in contents if content and not _BLANK.fullmatch(content)]


def marked_answers(text: str) -> list[str]:
    """Return what the text itself calls its answer: every box, or else the line after each marker."""
    text = text[-TAIL:]
    boxes = boxed(text)
    if boxes:
        return boxes
    answers = []
    for after_marker in _MARKER.split(text)[1:]:
        within_tag = after_marker.partition("</answer>")[0]
        line = within_tag.strip(" \n*_").partition("\n")[0]
        if line:
            answers.append(line[:MAX_ANSWER])
    return answers


def final_numbers(text: str) -> list[Fraction]:
    """Return each distinct number that the reply offers as its answer."""
    spans = [span for span in marked_answers(text) if not _starts_the_working(span)]
    offered = [value for span in spans for value in _offered(first_sentence(span), is_marked=True)]
    return list(dict.fromkeys(offered or _unmarked_numbers(text)))


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def as_number(text: str) -> Fraction | None:
    """Return the value of a text that is one number and nothing more."""
    text = text.strip(" \n*$").removeprefix("+")
    text = text.removesuffix(".").removesuffix("%").rstrip("\\$ ")
    match = NUMBER.fullmatch(text)
    return _value(match) if match else None


def _starts_the_working(span: str) -> bool:
    """Return whether a marker is followed by a calculation, as in "Answer: 16 - 7 = 9. She makes $18"."""
    sentence = first_sentence(span)
    return "=" in sentence and bool(NUMBER.search(span, len(sentence)))


def _unmarked_numbers(text: str) -> list[Fraction]:
    """Return what the last sentence with a number offers."""
    sentences = [sentence for sentence in _SENTENCE_END.split(text[-TAIL:]) if NUMBER.search(sentence)]
    if not sentences:
        return []
    offered = _offered(sentences[-1], is_marked=False)
    # Two bare numbers in a row are a column of guesses, so both count.
    if len(sentences) >= 2 and all(NUMBER.fullmatch(sentence.strip(" .?")) for sentence in sentences[-2:]):
        offered += _offered(sentences[-2], is_marked=False)
    return offered


def _offered(sentence: str, *, is_marked: bool) -> list[Fraction]:
    """Return the number straight after a marker, or else the last, with any that are listed beside it."""
    # In "18, because 9 eggs sell for 2" the answer stands before the reason.
    claim = _STARTS_A_REASON.split(sentence)[0]
    if is_marked and NUMBER.search(claim):
        sentence = claim
    # In "9 * 2 = 18" it is the last side.
    last_side = _EQUALS.split(sentence)[-1]
    if NUMBER.search(last_side) and not re.search(r"\bor\b", sentence):
        sentence = last_side

    numbers = list(NUMBER.finditer(sentence))
    # Start from the number that is the answer, and take in its neighbours for as long as they are
    # alternatives.
    if not (is_marked and _LEADING_NUMBER.match(sentence)):
        numbers.reverse()
    chosen = numbers[:1]
    for number in numbers[1:]:
        left, right = sorted((chosen[-1], number), key=re.Match.start)
        between = sentence[left.end() : right.start()]
        if not _JOINS_ALTERNATIVES.fullmatch(between[:_MAX_JOINING_TEXT]):
            break
        chosen.append(number)
    if any(map(_is_bound, chosen)):
        return []
    return [value for value in map(_value, chosen) if value is not None]


def _is_bound(number: re.Match[str]) -> bool:
    """Return whether the number bounds a variable, as the 3 of x < 3 does."""
    before = number.string[max(0, number.start() - _MAX_RELATION_TEXT) : number.start()]
    return bool(_VARIABLE_BEFORE.search(before) or _VARIABLE_AFTER.match(number.string, number.end()))


def _value(number: re.Match[str]) -> Fraction | None:
    digits = re.sub(r"[^\d.]", "", number["digits"])
    try:
        value = Fraction(digits + (number["exponent"] or "")) / int(number["divisor"] or 1)
    except (ValueError, ZeroDivisionError):  # more digits than Python converts, or 1/0
        return None
    return -value if number["sign"] or number["minus"] else value
