"""How torch's threads wait for work."""

import os

_SPINS = 300  # some microseconds


def shorten_spinning() -> None:
    """Have idle threads sleep soon. OpenMP reads this when it loads, which is when torch is imported.

    By default they spin for milliseconds. Beside any busy process, that takes the processor from the very
    thread that they are waiting for.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
