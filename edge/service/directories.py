"""The service's output directory and its fallback."""

from dataclasses import dataclass, field
from pathlib import Path

from edge.errors import LmicError
from edge.record.pipeline import create_bundle_path
from edge.record.recorder import Recorder
from edge.service.status import FaultRegistry, format_error
from edge.storage.files import require_new_path


@dataclass
class OutputDirectories:
    """`fallback` is on the device's own disk, for when `primary` is unmounted or read-only."""

    primary: Path
    fallback: Path
    faults: FaultRegistry
    # The directory of the latest path from `create_path`.
    active_directory: Path | None = field(default=None, init=False)

    def create_path(self, failed_directory: Path | None = None) -> Path:
        """Return a writable bundle path, in `failed_directory` only if there is no alternative."""
        if failed_directory != self.primary:
            try:
                return self._create_writable_path(self.primary)
            except LmicError as error:
                if self.fallback == self.primary:
                    raise
                self.faults.report_fault(
                    "storage", f"{format_error(error)}; bundles go to {self.fallback}"
                )
        return self._create_writable_path(self.fallback)

    def check_storage(self, recorder: Recorder) -> bool:
        """Update the storage fault, and return whether a recording can be stored."""
        try:
            directory = self.create_path().parent
            recorder.require_free_space(directory)
        except LmicError as error:
            self.faults.report_fault("storage", format_error(error))
            return False
        if directory == self.primary:
            self.faults.clear_fault("storage")
        return True

    def _create_writable_path(self, directory: Path) -> Path:
        path = create_bundle_path(directory)
        require_new_path(path)
        self.active_directory = directory
        return path
