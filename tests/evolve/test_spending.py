"""What a search pays an endpoint: stored responses, and the limit `evolve.spend`."""

import subprocess
import threading
import time

import pytest

from sapwood import InputError, SapwoodError
from sapwood.chat.response_cache import ResponseCache
from sapwood.evolve import evolve
from tests.support.parts import learns_from_examples
from tests.support.runs import SAPWOOD
from tests.support.searches import asked
from tests.support.server import serving


@pytest.mark.integration
def test_a_killed_evolution_pays_for_no_stored_answer_again(frozen, tmp_path):
    reached = threading.Event()
    out = tmp_path / "e"

    def answer(request):
        if len(server.requests) > 70 and not reached.is_set():
            reached.set()
            time.sleep(1)
        return learns_from_examples(request)

    with serving(answer) as server:
        command = [*SAPWOOD, "evolve", frozen(server), "--out", out, "--set", "model.concurrency=1"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            reached.wait(120)
            process.kill()
        with (out / "calls.jsonl").open("a") as file:
            file.write('\n{"request": "cut sho')
        resumed = evolve(frozen(server), out=out, resume=True)
        requests = asked(server)
        whole = evolve(frozen(server), out=tmp_path / "whole")
    assert len(requests) - len(set(requests)) == 1  # the one that had no answer yet
    assert (resumed.candidates, resumed.after.usage) == (whole.candidates, whole.after.usage)
    assert resumed.spent > whole.spent


def test_the_spending_limit_is_never_passed(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        with pytest.raises(SapwoodError, match=r"Stopped at evolve\.spend"):
            evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.spend": 2})
        assert 0 < 0.013 * len(server.requests) < ResponseCache(tmp_path / "e/calls.jsonl", None).spent <= 2
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.spend": 99}, resume=True)
        assert result.after.success == 1 and len(set(asked(server))) == len(server.requests)
        with pytest.raises(InputError, match="needs the prices"):
            evolve(frozen(server), out=tmp_path / "f", overrides={"evolve.spend": 2, "model.prices": None})


def test_the_response_cache_skips_a_line_that_was_cut_and_refuses_one_that_was_changed(tmp_path):
    path = tmp_path / "calls.jsonl"
    path.write_text('{"format": 1, "co')
    assert ResponseCache(path, None).spent == 0
    path.write_text('{"format": 1, "cost": "much"}')
    with pytest.raises(InputError, match="damaged"):
        ResponseCache(path, None)


def test_a_server_that_is_down_costs_nothing(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        recipe = frozen(server)
    with pytest.raises(InputError, match="Check that the server is up"):
        evolve(recipe, out=tmp_path / "e")
    assert ResponseCache(tmp_path / "e/calls.jsonl", None).spent == pytest.approx(0)
