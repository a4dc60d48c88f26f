"""Methods against their baselines. docs/results.md says how."""
