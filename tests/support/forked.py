"""Runs the command in a fork of a server that has imported the package, which saves a second."""

import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.warm"])


def _get_import_time_environment(environment):
    """Return the variables that may be read on import, so must equal the fork server's."""
    return {k: v for k, v in environment.items() if not k.startswith(("LMIC_", "PYTEST_"))}


_SERVER_ENVIRONMENT = {}


def start_server():
    _SERVER_ENVIRONMENT.update(_get_import_time_environment(os.environ))
    multiprocessing.forkserver.ensure_running()


def can_run_forked(environment, options):
    return (
        set(options) <= {"cwd"} and _get_import_time_environment(environment) == _SERVER_ENVIRONMENT
    )


def run_forked(arguments, environment, cwd="."):
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, name) for name in ("stdout", "stderr")]
        job = arguments, environment, Path(cwd).resolve(), output_paths
        process = _CONTEXT.Process(target=_run_command, args=job)
        process.start()
        process.join(300)
        process.kill()
        texts = (path.read_text() for path in output_paths)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _run_command(arguments, environment, cwd, output_paths):
    from edge.cli import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["lmic-edge", *arguments]
    main()
