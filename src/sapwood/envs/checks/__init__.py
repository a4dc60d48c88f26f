"""Checks that find faults in an environment without a model.

Each takes an `EnvChecker`, which plays fixed replies and collects the findings. `data` checks the tasks,
`solutions` the verifier, and `repeats` the state. `soundness` and `difficulty` judge single tasks.
"""
