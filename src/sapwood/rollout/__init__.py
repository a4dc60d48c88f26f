"""Playing episodes: the harness, and the plan that says which to play."""
