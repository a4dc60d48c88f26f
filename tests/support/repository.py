"""A small repository, with a function for each way of making a task or failing to."""

TEXTS = '''\
# -*- coding: latin-1 -*-
def _wrapped(word, mark):
    return mark + word + mark[::-1]


def frame(words, mark="<\xe9"):
    """Put the mark before each word, and its mirror image after. An empty mark is a ValueError.

    >>> frame(["a", "b"], "*")
    '*a* *b*'
    """
    # the secret of the trade
    if not mark:
        raise ValueError("some wording")
    return " ".join(_wrapped(word, mark) for word in words if word != "")
'''

NUMBERS = '''\
def steps(start: int, count: int):
    """Yield count numbers from start, each one more than three times the last."""
    while count > 0:
        yield start
        start, count = 3 * start + 1, count - 1


class Tally:
    def __init__(self, items):
        self.items = list(items)

    def advance(self, count):
        """Add the first count steps from the number of items, last first, and return the sum of all."""
        self.items.extend(reversed(list(steps(len(self.items), count))))
        return sum(self.items) - 1 + 1
'''

UNFIT = '''\
import time

def tiny(x):
    """Give it back as it is."""
    return x

def secret(n: int):
    return [n * i + 1 for i in range(n) if i % 2]

def stamp(n: int):
    """Add the number of the year to it."""
    return n * 2 + 1 + int(time.time() // 31_557_600)

def distinct(items: list[int]):
    """Twice each item plus one, each only once."""
    return [2 * item + 1 for item in {*items, 100, 200}]

def same(n: int):
    """Whether it is less than its successor."""
    return n + 1 > n and n - 1 < n

def idle(n: int):
    """Three times the number, after some thought."""
    unused = [n + 1, n - 2, n * 4, n + 5]
    return 3 * n

def gaps(items: list[int]):
    """How far each item is from the next, plus one."""
    return [abs(second - first) + 1 for first, second in zip(items, items[1:])]

def triangle(n: int):
    """The sum of the numbers up to n."""
    return sum(number + 1 if number else 1 for number in range(n))

def _closed_form(n):
    return max(n, 0) * (n + 1) // 2

def table(n: int):
    """The first n odd squares, from one."""
    return [(2 * i + 1) ** 2 for i in range(n)]

SQUARES = table(3)
'''

NEEDY = "import absent_package\ndef cubes(n):\n    return [i**3 - n for i in range(2 * n)]\n"
OLD_COPY = "def f(xs):\n    return [abs(b - a) + 1 for a, b in zip(xs, xs[1:])]\n"
TESTS = """\
import pytest
from kit.numbers import Tally

@pytest.mark.parametrize("items, count", [([4, 5], 2), ([], 3)])
def test_advance(items, count):
    tally = Tally(items)
    assert tally.advance(count)
"""


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_repository(folder):
    """As people keep one: several encodings, old tests, and what building leaves behind."""
    copies = [
        "build/lib/kit/texts.py",
        ".git/texts.py",
        "src/kit/texts.py.orig",
        "src/kit/__pycache__/texts.pyc",
    ]
    files = {
        "LICENSE": "Free.",
        "src/kit/__init__.py": "",
        "src/kit/texts.py": TEXTS.replace("\n", "\r\n").encode("latin-1"),
        "src/kit/numbers.py": NUMBERS.encode("utf-8-sig"),
        "src/kit/unfit.py": UNFIT,
        "src/kit/old.txt": OLD_COPY,
        "src/kit/broken.py": "print 'two'\n",
        "src/kit/needy.py": NEEDY,
        "src/kit/tests/test_numbers.py": TESTS,
    }
    write_files(folder, files | dict.fromkeys(copies, TEXTS.encode("latin-1")))
    (folder / "src/kit/link.py").symlink_to(folder / "build/lib/kit/texts.py")
    return folder
