"""A directory of JSON results, from which an interrupted run resumes."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge.storage.files import write_atomically

type Result = dict[str, Any]


def load_or_compute(
    directory: Path,
    name: str,
    compute: Callable[[], Result],
    is_valid: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """Return the result that `directory` caches for `name`, or compute and cache it."""
    path = directory / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
    with suppress(FileNotFoundError, ValueError):
        if is_valid(cached := dict(json.loads(path.read_bytes()))):
            return cached
    result = compute()
    with write_atomically(path, overwrite=True) as file:
        file.write(json.dumps(result).encode())
    return result
