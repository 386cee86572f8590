"""Runs Python on this computer, or on an emulated Cortex-A72 with Debian 13's arm64 packages."""

import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomli

from tests.support.device import PASSPHRASE
from tests.vm.image import (
    NUMPY_REQUIREMENT,
    PROJECT_ROOT,
    build_cached,
    run_command,
    write_file,
)


@dataclass(frozen=True)
class Processor:
    name: str
    python_command: list
    environment: dict

    def run_python(self, *arguments, label):
        """Return the standard output of a successful run, and print its CPU time."""
        start_seconds = _get_child_cpu_seconds()
        result = subprocess.run(
            list(map(str, [*self.python_command, *arguments])),
            env=os.environ | {"LMIC_PASSPHRASE": PASSPHRASE} | self.environment,
            cwd=PROJECT_ROOT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        print(f"{self.name} {label}: {_get_child_cpu_seconds() - start_seconds:.0f} s of CPU")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run_cli_json(self, command, *arguments):
        output = self.run_python("-m", "edge", command, *arguments, "--json", label=command)
        return json.loads(output)


def _get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def create_processors(plugin_directory):
    """Return the two processors by name. Both have the plug-in rig `small`."""
    metadata_directory = plugin_directory / "small_rig-1.dist-info"
    write_file(metadata_directory / "METADATA", "Name: small-rig\nVersion: 1\n")
    write_file(
        metadata_directory / "entry_points.txt",
        "[lmic_edge.rigs]\nsmall = tests.arm.small_rig:open_rig\n",
    )
    script = Path(__file__).with_name("debian.sh")
    root = build_cached("arm-debian", script.read_text(), lambda root: run_command(script, root))
    project = tomli.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    requirements = [NUMPY_REQUIREMENT, "pytest", *project["dependencies"]]
    wheels = build_cached(
        "arm-wheels", requirements, lambda directory: _install_wheels(requirements, directory)
    )
    emulator = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", root]
    arm_environment = {
        "PYTHONPATH": f"{plugin_directory}:{wheels}",
        "PYTHONPYCACHEPREFIX": str(wheels / "bytecode"),
    }
    return {
        "arm": Processor("arm", [*emulator, root / "usr/bin/python3"], arm_environment),
        "x86": Processor("x86", [sys.executable], {"PYTHONPATH": str(plugin_directory)}),
    }


def _install_wheels(requirements, directory):
    """Install aarch64 wheels as the installer does: for the system's NumPy, but without one."""
    uv_pip = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "pip"]
    target = ["--python-version=3.13", "--python-platform=aarch64-manylinux_2_40"]
    target += ["--only-binary=:all:"]
    pinned_requirements = subprocess.check_output(
        [*uv_pip, "compile", *target, "--no-emit-package=numpy", "--no-emit-package=pillow", "-"],
        input="\n".join(requirements).encode(),
    )
    install_options = ["--no-deps", "--target", directory, "--requirements", "-"]
    run_command(*uv_pip, "install", *target, *install_options, input=pinned_requirements)
