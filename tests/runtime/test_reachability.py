"""What a run needs to know of the network between its hosts. `benchmarks/hosts` tries whole runs."""

import asyncio
import socket

import pytest

from sapwood.config.settings import EnvSettings
from sapwood.core.deadlines import deadline
from sapwood.learn.ranks.group import _interface_variables
from sapwood.runtime.cluster import env_workers, reachability
from sapwood.runtime.cluster.reachability import OutageWatch, loopback_addresses


def test_only_urls_on_loopback_are_listed():
    options = {
        "a": "http://localhost:8000/v1",
        "b": ["wss://127.0.0.2", "http://localhost.example/", "http://[::1]:9"],
    }
    assert list(loopback_addresses(repr(options))) == [("localhost", 8000), ("127.0.0.2", 443), ("::1", 9)]


def test_ranks_use_the_interface_that_leads_to_rank_0_unless_one_is_named(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    assert _interface_variables("tcp://127.0.0.1:1") == {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_call_times_out_only_while_its_host_answers(is_cut_off, monkeypatch):
    monkeypatch.setattr(reachability, "CONNECT_SECONDS", 0.01)

    async def ends_in_time(node):
        try:
            async with deadline(0.3):
                watching = asyncio.create_task(OutageWatch().excuse(node))
                await asyncio.sleep(0.6)
                return watching.cancel()
        except TimeoutError:
            return False

    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        if not is_cut_off:
            host.listen(1000)
        assert asyncio.run(ends_in_time(host.getsockname())) == is_cut_off


def test_slow_calls_share_the_probes_of_their_host(monkeypatch):
    probes = []

    async def answers(*node):
        probes.append(node)
        return True

    async def watch(outages):
        watchers = [asyncio.create_task(outages.excuse(("127.0.0.1", 1))) for _ in range(200)]
        await asyncio.wait(watchers, timeout=0.35)

    monkeypatch.setattr(reachability, "CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(reachability, "answers", answers)
    asyncio.run(watch(OutageWatch()))
    assert 0 < len(probes) < 10


def test_the_check_of_a_host_covers_built_in_environments():
    assert len({env_workers._code_digest(EnvSettings(name=name)) for name in ("directory", "rooms")}) == 2
