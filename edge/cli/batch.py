"""Runs a command over several bundles, so that one bad bundle does not stop the rest."""

import random
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from edge.cli.common import PATH_TYPE, print_result, print_stderr
from edge.cli.passphrases import PassphraseCache
from edge.cli.progress import create_progress_bar
from edge.errors import InputError, LmicError
from edge.keys.keyring import KeyProvider, Keyring, MissingKeyError, strip_traceback
from edge.playback.codec_cache import CodecCache
from edge.storage.paths import (
    create_private_directory,
    find_bundles,
    is_directory,
    is_directory_argument,
)

VERDICT_BY_EXIT_CODE = {0: "complete", 1: None, 3: "incomplete", 4: "damaged", 5: "unknown-signer"}
# About 15 s of audio at the default bit rate.
_MAX_SHORT_BUNDLE_BYTES = 1 << 19
_WORKER_COUNT = 3
bundles_argument = click.argument(
    "paths", metavar="BUNDLE...", nargs=-1, required=True, type=PATH_TYPE
)
signer_option = click.option(
    "--signer",
    "signer_argument",
    metavar="FILE|FINGERPRINT",
    help="Require this signer in place of the key's enrolled device, to recover bundles that "
    "were made with a damaged or replaced signing.key.",
)


@dataclass
class BatchItemResult:
    """The result for one bundle. A command fills it in, so metadata survives a later error."""

    path: Path
    metadata: dict[str, Any] = field(default_factory=dict)
    summary: str = ""
    error: LmicError | None = None

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Store an `LmicError` that the block raises, so that the batch continues."""
        try:
            yield
        except LmicError as error:
            self.error = error
        self.error = self.error and strip_traceback(self.error)

    def to_dict(self) -> dict[str, Any]:
        failure = {"error": str(self.error)} if self.error else {}
        return {"bundle": str(self.path)} | self.metadata | failure


type BatchAction = Callable[[BatchItemResult, KeyProvider], None]


class BundleBatch:
    """The bundles that a command line names, and their keys."""

    def __init__(
        self, paths: Sequence[Path], key_paths: Sequence[Path], passphrase_file: Path | None
    ) -> None:
        self.is_multiple = len(paths) > 1 or is_directory(paths[0])
        self.relative_paths = find_bundles(paths)
        self.passphrases = PassphraseCache(passphrase_file)
        self.codec_cache = CodecCache()
        self._results = {path: BatchItemResult(path) for path in self.relative_paths}
        self._keyring = Keyring(key_paths, self.passphrases.open_key) if key_paths else None

    @property
    def results(self) -> list[BatchItemResult]:
        """The result of each bundle, in the order of the command line."""
        return list(self._results.values())

    def iter_items(
        self, verb: str, shuffle: bool = False
    ) -> Iterator[tuple[BatchItemResult, KeyProvider]]:
        """Yield each bundle's result and key getter, with a progress bar labeled `verb`.

        Bundles are grouped by key. With `shuffle` their order is otherwise random.
        """
        paths = list(self.relative_paths)
        if shuffle:
            random.SystemRandom().shuffle(paths)
        pairs: Iterable[tuple[Path, KeyProvider]] = (
            self._keyring.iter_bundle_keys(paths)
            if self._keyring
            else [(path, _raise_missing_key) for path in paths]
        )
        with create_progress_bar(
            verb, len(paths), "bundles", is_hidden=not self.is_multiple
        ) as bar:
            self.passphrases.before_prompt = bar.clear
            for path, get_key in pairs:
                yield self._results[path], get_key
                bar.update()

    def process_items(
        self, verb: str, action: BatchAction, shuffle: bool = False, is_concurrent: bool = True
    ) -> None:
        """Call `action` for each of `iter_items`, and store any `LmicError` in its result.

        With `is_concurrent`, short bundles are processed concurrently, because one of them cannot
        occupy several cores. A long one stays on the calling thread, where Ctrl-C interrupts it.
        """

        def process_item(result: BatchItemResult, get_key: KeyProvider) -> None:
            with result.capture_error():
                action(result, get_key)

        pending, previous_getter = deque[Future[None]](), None

        def wait_for_workers(max_pending: int = 0) -> None:
            while len(pending) > max_pending:
                pending.popleft().result()

        if self._keyring:
            self._keyring.before_key_release = wait_for_workers
        with ThreadPoolExecutor(_WORKER_COUNT) as executor:
            for result, get_key in self.iter_items(verb, shuffle):
                # A key's first bundle fills the key's caches, which have no locks.
                if is_concurrent and get_key is previous_getter and _is_short_bundle(result.path):
                    wait_for_workers(_WORKER_COUNT)
                    pending.append(executor.submit(process_item, result, get_key))
                else:
                    wait_for_workers()
                    process_item(result, get_key)
                previous_getter = get_key
            wait_for_workers()


def _is_short_bundle(path: Path) -> bool:
    try:
        return path.stat().st_size <= _MAX_SHORT_BUNDLE_BYTES
    except OSError:
        return False


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print_stderr(f"warning: {message}")


def _raise_missing_key() -> Any:
    raise InputError("no key was given", hint="name it with --psf")


class OutputPaths:
    """Maps bundles to outputs: one file, or a directory in which each keeps its relative path."""

    def __init__(self, batch: BundleBatch, out: str, suffix: str) -> None:
        self.path, self._relative_paths, self._suffix = Path(out), batch.relative_paths, suffix
        self.is_directory = batch.is_multiple or is_directory_argument(out)
        if out == "-" and self.is_directory:
            raise click.UsageError("`-o -` takes one bundle")
        looks_like_file = self.path.suffix[1:].isalpha() or self.path.suffix == ".mp3"
        if batch.is_multiple and looks_like_file and not is_directory_argument(out):
            raise click.UsageError(
                f"for several bundles -o is a directory, such as {self.path.stem}/"
            )
        self._bundle_by_target: dict[str, Path] = {}
        for bundle in self._relative_paths:
            self._bundle_by_target.setdefault(self._normalize_target(bundle), bundle)

    def prepare_path(self, bundle: Path) -> Path:
        """Return the output path of `bundle`, and create its parent directories."""
        if not self.is_directory:
            return self.path
        target = self.get_target_path(bundle)
        if (first_bundle := self._bundle_by_target[self._normalize_target(bundle)]) != bundle:
            raise InputError(
                f"{bundle} and {first_bundle} would both be written to {target}",
                hint="rename one, or give it another directory",
            )
        create_private_directory(self.path)
        create_private_directory(target.parent)
        return target

    def get_target_path(self, bundle: Path) -> Path:
        name = self._relative_paths[bundle]
        stem = name.stem if name.suffix.lower() == ".lmic" else name.name
        return self.path / name.parent / (stem + self._suffix)

    def _normalize_target(self, bundle: Path) -> str:
        # FAT, macOS and Windows ignore case, and macOS also ignores Unicode normalization.
        return unicodedata.normalize("NFC", str(self.get_target_path(bundle))).casefold()


def find_worst_error(results: Iterable[BatchItemResult]) -> LmicError | None:
    errors = (result.error for result in results if result.error)
    return max(errors, key=lambda error: error.exit_code, default=None)


def count_states(states: Iterable[str]) -> tuple[dict[str, int], str]:
    """Return the number of bundles in each state, and a one-line summary of them."""
    counts = Counter(states)
    breakdown = ", ".join(f"{count:,} {state}" for state, count in counts.most_common())
    return dict(counts), f"{counts.total():,} bundle{'s' * (counts.total() != 1)}: {breakdown}"


def describe_failure(error: LmicError) -> str:
    if isinstance(error, MissingKeyError):
        return "without a key"
    return VERDICT_BY_EXIT_CODE[error.exit_code] or "failed"


def raise_worst_error(results: Sequence[BatchItemResult]) -> None:
    """Raise the error with the highest exit code, and print the others.

    Errors for the same missing key are merged into one.
    """
    errors: dict[str, LmicError] = {}
    missing_key_counts = Counter[str]()
    for result in results:
        if isinstance(error := result.error, MissingKeyError):
            missing_key_counts[error.reason] += 1
            if (count := missing_key_counts[error.reason]) > 1:
                errors[error.reason] = MissingKeyError(
                    f"{count:,} bundles, such as {result.path}, are for {error.reason}",
                    hint=error.hint,
                )
            errors.setdefault(error.reason, error)
        elif error:
            message = str(error)
            if len(results) > 1 and str(result.path) not in message:
                message = f"{result.path}: {message}"
            errors[message] = type(error)(message, hint=error.hint)
    worst = max(errors.values(), key=lambda error: error.exit_code, default=None)
    printed_hints = {worst.hint} if worst else set()
    for other in errors.values():
        if other is not worst:
            print_stderr(f"error: {other}")
            if other.hint not in printed_hints:
                print_stderr(f"hint: {other.hint}")
                printed_hints.add(other.hint)
    if worst:
        raise worst


def report_outputs(
    as_json: bool, results: Sequence[BatchItemResult], as_rows: bool, action: str = "written"
) -> None:
    """Print the results of a command that makes an output per bundle, and raise the worst error.

    A result has no metadata if no output was made. With `as_rows`, all results and their totals are
    printed. `action` is the past participle that the totals use.
    """
    if not as_rows:
        if results[0].metadata:
            print_result(as_json, results[0].metadata, results[0].summary)
        return raise_worst_error(results)

    def describe_state(result: BatchItemResult) -> str:
        if not result.metadata and result.error:
            return f"not {action}"
        state = f"already {action}" if result.metadata.get("skipped") else action
        return f"{state} but {describe_failure(result.error)}" if result.error else state

    counts, summary = count_states(map(describe_state, results))
    metadata = {"bundles": [result.to_dict() for result in results], "totals": counts}
    lines = [result.summary for result in results if result.summary]
    print_result(as_json, metadata, "\n".join([*lines, f"{summary}."]))
    return raise_worst_error(results)
