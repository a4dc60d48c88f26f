"""The sandbox's program, which prints the package's own score for one answer."""

import importlib.util
import os
import pickle
import sys

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # or NumPy would start a thread for each core
    module, job = sys.stdin.read().split()
    parts = module.split(".")
    # The module's packages import every data set, which takes seconds. So they are registered, and not run.
    for depth in (1, 2):
        package = ".".join(parts[:depth])
        spec = importlib.util.find_spec(package)
        assert spec
        sys.modules[package] = importlib.util.module_from_spec(spec)
    importlib.import_module("reasoning_gym.coaching")  # its cycle of imports works only from this end
    dataset, answer, entry = pickle.loads(bytes.fromhex(job))
    print("loaded", flush=True)
    print(f"\nscore {float(dataset.score_answer(answer, entry))}")
