"""Temporary folders for the disk pools of benchmarks and chaos runs."""

import tempfile
from pathlib import Path

from kvferry.daemon.settings import StartupError


def scratch_folder(parent: Path | None) -> "tempfile.TemporaryDirectory[str]":
    """Create a temporary folder in `parent`, or in the system's default place if that is None."""
    try:
        return tempfile.TemporaryDirectory(prefix="kvferry-bench-", dir=parent)
    except OSError as error:
        raise StartupError(
            f"cannot write in {parent or 'the temporary folder'}: {error.strerror}."
            " Give a writable folder as --disk-dir"
        ) from None
