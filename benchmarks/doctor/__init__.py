"""The doctor, scored on real training runs with planted faults. docs/results.md has the results."""
