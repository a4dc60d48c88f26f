import io

import pytest

from sapwood.core.text import cut, open_text, shorten


@pytest.mark.parametrize(
    "data",
    [
        "é\r\nb\r".encode(),
        "\ufeffé\nb\n".encode(),
        "\ufeffé\r\nb\r\n".encode("utf-16-le"),
        "\ufeffé\r\nb\r\n".encode("utf-16-be"),
    ],
)
def test_text_reads_the_same_with_any_byte_order_mark_and_line_ending(data):
    assert open_text(io.BytesIO(data)).read() == "é\nb\n"


def test_bad_bytes_are_refused_or_replaced_and_never_guessed_at():
    data = "café!".encode("cp1252")
    with pytest.raises(UnicodeDecodeError):
        open_text(io.BytesIO(data)).read()
    assert open_text(io.BytesIO(data), errors="replace").read() == "caf\ufffd!"


def test_a_shortened_text_keeps_one_end():
    assert shorten("a\n b c", 6) == "a\n b c"
    assert shorten("a\n b c", 4) == "a\n b..."
    assert shorten("a\n b c", 5, one_line=True) == "a b..."
    assert shorten("a\n b c", 3, keep="end") == "...b c"


def test_a_second_cut_counts_what_the_first_took():
    once = cut("x" * 1000, 100)
    assert cut(once, 10) == "xxxxx\n[... 990 characters cut ...]\nxxxxx"
