"""The numbers that a step reports, and those that a model estimates for its episodes."""

from collections.abc import Mapping, Sequence

Metrics = dict[str, float | None]  # by name; None where there was nothing to measure
Estimates = Mapping[str, Sequence[float]]  # by episode id: a number for each sampled token, or each turn
