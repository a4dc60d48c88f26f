"""Repairing and drafting worlds. Claims decide here, in the place of the gate's paired scores."""
