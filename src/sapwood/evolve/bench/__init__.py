"""Evo-Bench: scoring an evolver on tasks that tell harnesses apart. See docs/evolve.md."""
