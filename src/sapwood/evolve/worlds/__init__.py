"""Repairing and drafting worlds. A repair changes what a score means, so claims judge it, and not the gate.

`inspection` finds a world's faults. `repair` tries patches on them, from `rules` or from a model that reads
`prompts`, and `validation` decides which are true repairs. `scenario` has a model draft a whole world.
"""
