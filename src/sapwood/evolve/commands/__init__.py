"""The public functions: `evolve`, `heal`, `confirm` and `gate`."""
