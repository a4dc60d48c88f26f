"""A recipe that the tests of harnesses, of spending and of the benchmark share."""

import pytest

from tests.support.parts import PARTS


@pytest.fixture
def frozen(tmp_path):
    """A recipe for a server's model, which gains 20 points from each worked example."""

    def write(server):
        path = tmp_path / "frozen.toml"
        path.write_text(
            f"""
            model = {{ name = "m", url = "{server.url}", prices = [1e3, 1e3], retries = 0 }}
            env.name = '{PARTS}:Doubling'
            harness.max_turn_tokens = 8
            rollout.isolation = "thread"
            [evolve]
            frozen = true
            proposer = "hsi"
            parents = "bound"
            rounds = 3
            ranking_tasks = 15
            """
        )
        return path

    return write
