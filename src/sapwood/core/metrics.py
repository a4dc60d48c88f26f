"""The numbers that a step reports."""

Metrics = dict[str, float | None]  # by name; None where there was nothing to measure
