"""The public names of release 0.2.0, which every later release must keep.

`tests/public/released.json` was recorded from commit c0515c5. Add to it; never change an entry.
"""

import json
from pathlib import Path

RELEASED = json.loads((Path(__file__).parents[1] / "public/released.json").read_text())
_JSON_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", str: "string"}


def list_key_paths(value, path=""):
    """Return the path of every key in a JSON `value`, and `path:type` for each scalar in it."""
    if isinstance(value, dict):
        children = [(f"{path}.{key}", child) for key, child in value.items()]
    elif isinstance(value, list):
        children = [(f"{path}[]", child) for child in value]
    else:
        return {path} if value is None else {path, f"{path}:{_JSON_TYPE_NAMES[type(value)]}"}
    return {path}.union(*(list_key_paths(child, child_path) for child_path, child in children))


def assert_released_keys(scenario, output):
    """Assert that `output` has every key, of the same type, that the release gave in `scenario`."""
    missing = set(RELEASED["json"][scenario]) - list_key_paths(output)
    assert not missing, f"`{scenario}` no longer gives {sorted(missing)}"
