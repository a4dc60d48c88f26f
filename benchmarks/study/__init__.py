"""Methods against their baselines. docs/studies.md says how."""
