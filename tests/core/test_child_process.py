import sys

import pytest

from sapwood.core.child_process import ChildProcess, Codec, NoReply

ECHO = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
PATIENCE = 60


def python(program, *codec, **options):
    return ChildProcess([sys.executable, "-I", "-S", "-c", program], *codec, **options)


def test_messages_go_through_the_codec_both_ways():
    child = python(ECHO, Codec(encode=lambda number: b"%d\n" % number, decode=lambda line: int(line) + 1))
    child.send(6)
    assert child.receive(PATIENCE) == 7
    child.close()
    assert not child.is_alive


def test_a_child_that_writes_much_to_standard_error_is_not_blocked():
    child = python("import sys\nprint('x' * 1_000_000, file=sys.stderr)\n" + ECHO)
    child.send({"text": "two\nlines"})
    assert child.receive(PATIENCE) == {"text": "two\nlines"}
    child.close()


def test_a_crash_is_reported_with_its_last_error_line_and_so_is_every_later_request():
    child = python("raise OSError('the disk is full')")
    child.send("hello")
    with pytest.raises(NoReply) as crash:
        child.receive(PATIENCE)
    assert (crash.value.last_error_line, crash.value.timed_out) == ("OSError: the disk is full", False)
    child.send("hello")
    with pytest.raises(NoReply):
        child.receive(PATIENCE)


@pytest.mark.parametrize(
    ("program", "timeout", "timed_out"),
    [("", 0.05, True), ("print('no JSON', flush=True)", PATIENCE, False)],
    ids=["silent", "garbled"],
)
def test_a_child_that_gives_no_message_is_killed(program, timeout, timed_out):
    child = python(f"{program}\nimport time\ntime.sleep({PATIENCE})")
    with pytest.raises(NoReply) as no_reply:
        child.receive(timeout)
    assert no_reply.value.timed_out == timed_out
    assert not child.is_alive


def test_a_child_may_clean_up_at_the_end_of_its_input(tmp_path):
    child = python(ECHO + "\nopen('cleaned', 'w').close()", cwd=str(tmp_path), exit_seconds=PATIENCE)
    child.close()
    assert (tmp_path / "cleaned").exists()
