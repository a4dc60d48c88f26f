"""The run folder and the records in it: episodes, metrics, checkpoints, evaluations and searches."""
