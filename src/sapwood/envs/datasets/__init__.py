"""An environment's tasks: loading them, and splitting them into training and held-out ones."""
