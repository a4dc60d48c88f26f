"""python -m benchmarks.math_answers FILE...: the `math` verifier on the answers of public sets, in JSONL."""

import argparse
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import math_verify

from sapwood import RunError, verifiers
from sapwood.verifiers.answers import final_answer

MOST_ALIKE = 6  # answers with the same digits that are compared with each other


def answers_in(path: Path) -> list[str]:
    """Each different one."""
    answers = []
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        answer = next(row[key] for key in ("final_answer", "answer", "solution") if key in row)
        answers.append(final_answer(answer[0] if isinstance(answer, list) else answer))
    return [answer for answer in dict.fromkeys(answers) if answer]


def boxed(answer: str) -> str:
    formula = re.sub(r"(?<!\\)\$", "", answer)
    return rf"So it is $\boxed{{{formula}}}$."


def respelt(answer: str) -> str:
    """The same to a reader, but another text."""
    answer = answer.replace(r"\frac", r"\dfrac").replace(r"\left(", "(").replace(r"\right)", ")")
    return re.sub(r"(?<=\S)([+=])", r" \1 ", answer)


def alike(answers: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs that are easily mistaken: with the same digits, or differing only in the last digit."""
    by_digits = defaultdict(list)
    for answer in answers:
        by_digits["".join(sorted(re.findall(r"\d", answer)))].append(answer)
        changed = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), answer)
        if changed != answer:
            yield changed, answer
    for group in by_digits.values():
        yield from itertools.combinations(sorted(group, key=len)[:MOST_ALIKE], 2)


def ours(reply: str, expected: str) -> bool:
    try:
        return verifiers.math(reply, expected).success == 1
    except RunError:
        return False


def library(answer: str, expected: str) -> bool:
    return math_verify.verify(math_verify.parse(boxed(expected)), math_verify.parse(boxed(answer)))


def measured(path: Path) -> dict[str, Any]:
    answers = answers_in(path)
    others = [answer for answer in answers if respelt(answer) != answer]
    verdicts = {pair: (ours(boxed(pair[0]), pair[1]), library(*pair)) for pair in alike(answers)}
    return {
        "answers": len(answers),
        "unequal_bare": [answer for answer in answers if not ours(answer, answer)],
        "unequal_boxed": [answer for answer in answers if not ours(boxed(answer), answer)],
        "respelt": len(others),
        "unequal_respelt": [answer for answer in others if not ours(boxed(respelt(answer)), answer)],
        "pairs": len(verdicts),
        "equal_by_both": [pair for pair, said in verdicts.items() if said == (True, True)],
        "equal_by_ours_alone": [pair for pair, said in verdicts.items() if said == (True, False)],
        "equal_by_the_library_alone": [pair for pair, said in verdicts.items() if said == (False, True)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    logging.disable(logging.WARNING)
    for path in parser.parse_args().files:
        print(json.dumps({"file": path.name, **measured(path)}), flush=True)


if __name__ == "__main__":
    main()
