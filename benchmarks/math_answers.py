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

MAX_SIMILAR = 6  # answers with the same digits that are compared with each other


def answers_in(path: Path) -> list[str]:
    """Read a file's distinct final answers."""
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
    """Write an answer in another way that means the same to a reader."""
    answer = answer.replace(r"\frac", r"\dfrac").replace(r"\left(", "(").replace(r"\right)", ")")
    return re.sub(r"(?<=\S)([+=])", r" \1 ", answer)


def similar_pairs(answers: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs that are easily mistaken: with the same digits, or differing only in the last digit."""
    by_digits = defaultdict(list)
    for answer in answers:
        by_digits["".join(sorted(re.findall(r"\d", answer)))].append(answer)
        changed = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), answer)
        if changed != answer:
            yield changed, answer
    for group in by_digits.values():
        yield from itertools.combinations(sorted(group, key=len)[:MAX_SIMILAR], 2)


def sapwood_accepts(reply: str, expected: str) -> bool:
    try:
        return verifiers.math(reply, expected).success == 1
    except RunError:
        return False


def library_accepts(answer: str, expected: str) -> bool:
    return math_verify.verify(math_verify.parse(boxed(expected)), math_verify.parse(boxed(answer)))


def measure(path: Path) -> dict[str, Any]:
    answers = answers_in(path)
    respellable = [answer for answer in answers if respelt(answer) != answer]
    verdicts = {
        (answer, expected): (sapwood_accepts(boxed(answer), expected), library_accepts(answer, expected))
        for answer, expected in similar_pairs(answers)
    }
    return {
        "answers": len(answers),
        "unequal_bare": [answer for answer in answers if not sapwood_accepts(answer, answer)],
        "unequal_boxed": [answer for answer in answers if not sapwood_accepts(boxed(answer), answer)],
        "respelt": len(respellable),
        "unequal_respelt": [
            answer for answer in respellable if not sapwood_accepts(boxed(respelt(answer)), answer)
        ],
        "pairs": len(verdicts),
        "equal_by_both": [pair for pair, verdict in verdicts.items() if verdict == (True, True)],
        "equal_by_ours_alone": [pair for pair, verdict in verdicts.items() if verdict == (True, False)],
        "equal_by_the_library_alone": [
            pair for pair, verdict in verdicts.items() if verdict == (False, True)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    logging.disable(logging.WARNING)
    for path in parser.parse_args().files:
        print(json.dumps({"file": path.name, **measure(path)}), flush=True)


if __name__ == "__main__":
    main()
