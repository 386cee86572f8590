"""Discovery of audio files in a corpus directory, for training, the audit and the benchmarks."""

from pathlib import Path

# Training reads audio with libsndfile, which supports only these formats.
SNDFILE_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
_AUDIO_SUFFIXES = (
    *SNDFILE_SUFFIXES,
    ".m4a",
    ".aac",
    ".webm",
    ".mka",
    ".oga",
    ".caf",
    ".wma",
    ".amr",
)


def find_audio_files(directory: Path, suffixes: tuple[str, ...] = _AUDIO_SUFFIXES) -> list[Path]:
    """Return the sorted paths under `directory`, at any depth, that have one of `suffixes`.

    Hidden files, such as the `._` metadata files of macOS, are skipped.
    """
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and path.is_file()
    )
