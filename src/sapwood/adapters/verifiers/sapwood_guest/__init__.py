"""Runs in the Python that has `verifiers`, which may lack Sapwood. So it imports nothing else of ours."""
