"""Shares the result of expensive setup between pytest-xdist workers."""

import fcntl
import os
import pickle


def build_once(tmp_path_factory, name, build):
    """Call `build` on a new directory once per test run, and return a copy of its result."""
    root = tmp_path_factory.getbasetemp()
    cache_path = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / f"{name}.pickle"
    with cache_path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not cache_path.stat().st_size:
            file.write(pickle.dumps(build(tmp_path_factory.mktemp(name))))
        file.seek(0)
        return pickle.load(file)
