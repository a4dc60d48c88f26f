"""Playing many episodes: the order of tasks, retries, and added rewards."""
