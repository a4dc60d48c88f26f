"""The text of a task: the signature, the description, the examples, and how results are compared."""

import re
import textwrap

from sapwood.core.text import printable
from sapwood.forge.guest.observer import DIGITS, MAX_ITEMS
from sapwood.forge.suite import TestSuite
from sapwood.forge.units import first_line

MIN_WORDS = 4
MIN_FENCE = 3  # backticks


def is_description(text: str) -> bool:
    """Return whether a text has a few words before its first example."""
    prose = text.partition(">>>")[0]
    return len(re.findall(r"[^\W\d]{2,}", prose)) >= MIN_WORDS


def format_examples(suite: TestSuite) -> str:
    """Write the examples as a doctest has them."""
    return "\n".join(f">>> {case.call.text(suite.unit.name)}\n{case.outcome}" for case in suite.examples)


def write_statement(suite: TestSuite, description: str) -> str:
    """Write a task's instruction. `description` is the writer's, and may be empty."""
    unit = suite.unit
    signature_and_docstring = "".join(unit.module.lines[first_line(unit.node) - 1 : unit.body_start])
    imports = "".join(f">>> {statement}\n" for statement in suite.example_imports)
    paragraphs = [
        f"Write the body of `{unit.qualname}` in `{unit.module.path}`, which now raises NotImplementedError.",
        _fenced(textwrap.dedent(signature_and_docstring).rstrip()),
        description,
        "It must give these results:",
        _fenced(imports + format_examples(suite)),
        " ".join(_notes(suite)),
    ]
    return printable("\n\n".join(filter(None, paragraphs))) + "\n"


def _notes(suite: TestSuite) -> list[str]:
    """Say how results are compared, with only the rules that these tests use."""
    outcomes = "\n".join(case.outcome for case in suite.tests)
    notes = ["Hidden tests make more calls like these."]
    if "iter([" in outcomes:
        notes.append(f"`iter([...])` stands for any iterator; its first {MAX_ITEMS} items count.")
    if "{" in outcomes:
        notes.append("The order of a dict or a set does not count.")
    if re.search(r"\d\.\d", outcomes):
        notes.append(f"Floats are compared to {DIGITS - 1} digits or decimal places.")
    if any(case.raises for case in suite.tests):
        notes.append("Of an error, only the class counts.")
    notes.append("Change no argument, unless an example does.")
    notes.append("Other functions that raise NotImplementedError are not part of this task.")
    return notes


def _fenced(code: str) -> str:
    # A docstring may hold a fence of its own, so this one has to be longer.
    longest = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(MIN_FENCE, longest + 1)
    return f"{fence}python\n{code}\n{fence}"
