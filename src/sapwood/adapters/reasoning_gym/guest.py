"""Runs in the sandbox: the package's own score for one answer."""

import importlib.util
import os
import pickle
import sys

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # or NumPy would start a thread for each core
    module, job = sys.stdin.read().split()
    parts = module.split(".")
    # Its packages import every data set, which takes seconds. They are entered without being run.
    for package in (".".join(parts[:depth]) for depth in (1, 2)):
        spec = importlib.util.find_spec(package)
        assert spec
        sys.modules[package] = importlib.util.module_from_spec(spec)
    importlib.import_module("reasoning_gym.coaching")  # the one way into a circle of its imports
    dataset, answer, entry = pickle.loads(bytes.fromhex(job))
    print("loaded", flush=True)
    print(f"\nscore {float(dataset.score_answer(answer, entry))}")
