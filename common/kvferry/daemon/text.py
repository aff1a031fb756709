"""Reads a user's text file, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from kvferry.daemon.settings import StartupError, format_size

_MAX_BYTES = 16 << 20
_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path) -> str:
    """A small file, whole."""
    text, length = [], 0
    for line in read_lines(path):
        text.append(line)
        if (length := length + len(line)) > _MAX_BYTES:
            raise StartupError(f"{path} is larger than the limit of {format_size(_MAX_BYTES)}")
    return "".join(text)


def read_lines(path: Path, max_line_bytes: int = _MAX_BYTES) -> Iterator[str]:
    """Yield the lines of a file or a pipe, which may be compressed with gzip.

    The text is UTF-8, UTF-16 with a byte-order mark, or Windows-1252, with any line ends.
    """
    try:
        with path.open("rb") as stored:
            file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP_MAGIC else stored
            wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            lines = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "kvferry-cp1252")
            while line := lines.readline(max_line_bytes + 1):
                if len(line) > max_line_bytes:
                    limit = format_size(max_line_bytes)
                    raise StartupError(f"{path} has a line larger than the limit of {limit}")
                if "\0" in line:
                    raise StartupError(f"{path} is not text; save it as UTF-8")
                yield line
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StartupError(f"{path} is a damaged or incomplete gzip file: {error}") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("kvferry-cp1252", _as_windows_text)
