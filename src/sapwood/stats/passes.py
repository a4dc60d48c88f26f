"""Unbiased estimates from `tries` attempts at a task, of which `solved` succeeded."""

from math import comb


def pass_at(k: int, solved: int, tries: int) -> float:
    """Estimate pass@k: the chance that at least one of k attempts succeeds."""
    return 1 - comb(tries - solved, k) / comb(tries, k)


def pass_all(k: int, solved: int, tries: int) -> float:
    """Estimate pass^k: the chance that all of k attempts succeed."""
    return comb(solved, k) / comb(tries, k)


def doublings(most: int) -> list[int]:
    """Return 1, 2, 4 and so on, and `most` itself."""
    return sorted({most, *(1 << power for power in range(most.bit_length()))})
