"""What the tests of searches and of healing share."""

import json

from tests.support.paths import SUPPORT

PROPOSERS = SUPPORT / "proposers.py"

# Overrides for the recipe `lock`, under which one token is too few for any reply.
TRUNCATED = {"evolve.proposer": "rules", "env.length": 1, "harness.max_turn_tokens": 1}


def asked(server):
    """Return each request that a server has had, as text."""
    return [json.dumps(request, sort_keys=True) for request in server.requests]
