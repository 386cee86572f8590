"""Checks that the service's sandbox allows what its libraries call."""

import json
import re
import subprocess
from pathlib import Path

UNIT_PATH = Path(__file__).parents[2] / "systemd/lmic-edge.service"


def expand_system_calls(names):
    """Return the system calls in `names`, with systemd's groups expanded recursively."""
    calls = {name for name in names if not name.startswith("@")}
    if groups := set(names) - calls:
        listing = subprocess.check_output(["systemd-analyze", "syscall-filter", *groups], text=True)
        calls |= expand_system_calls(re.findall(r"(?m)^ +([@\w-]+)$", listing))
    return calls


def test_sandbox_allows_clone3():
    """libcamera isolates an unsigned module with clone3, which any RestrictNamespaces blocks."""
    command = ["systemd-analyze", "security", "--offline=true", "--json=short", UNIT_PATH]
    restrictions = [
        item["set"]
        for item in json.loads(subprocess.check_output(command))
        if item["json_field"].startswith("RestrictNamespaces")
    ]
    assert restrictions and not any(restrictions)
    [allowed_names] = re.findall("(?m)^SystemCallFilter=(.*)", UNIT_PATH.read_text())
    assert "clone3" in expand_system_calls(allowed_names.split())
