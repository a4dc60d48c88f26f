"""The parts of the built-in harness, each behind its keys in `[harness]`. See docs/harness.md."""
