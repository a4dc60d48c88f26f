from dataclasses import dataclass

import pytest

from sapwood import InputError
from sapwood.core.versioned import read_versioned


@dataclass
class Note:
    format: int
    text: str


def read(folder, content):
    path = folder / "note.json"
    path.write_text(content)
    return read_versioned(Note, path, known=2, fix="Restore it.")


def test_an_earlier_format_is_read(tmp_path):
    assert read(tmp_path, '{"format": 1, "text": "a"}') == Note(1, "a")


def test_a_later_format_is_named_even_if_it_has_other_fields(tmp_path):
    with pytest.raises(InputError, match="has format 3, and this Sapwood reads 2"):
        read(tmp_path, '{"format": 3, "lines": []}')


@pytest.mark.parametrize(
    "content", ["", "[]", '{"text": "a"}', '{"format": 1}', '{"format": "3", "text": "a"}']
)
def test_anything_else_is_damaged(tmp_path, content):
    with pytest.raises(InputError, match=r"is damaged\. Restore it\."):
        read(tmp_path, content)
