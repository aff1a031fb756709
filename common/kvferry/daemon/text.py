"""Reads the text files that users supply: settings, tokens, model configs and traces.

A file may be a pipe, may be compressed with gzip, and may have any line ends. Libraries turn its
bytes into text by fixed rules, never by a statistical guess, which would misread short files.
"""

import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from kvferry.daemon.settings import StartupError, format_size

_MAX_CHARACTERS = 16 << 20
_MAX_BYTES = 4 * _MAX_CHARACTERS  # A character takes at most four bytes.
_CHUNK_BYTES = 64 << 10
_GZIP_MAGIC = b"\x1f\x8b"
# These are tried in order, after the encoding that a byte-order mark names. Latin-1 accepts every
# byte, including the five that Windows-1252 leaves undefined, so the library never has to guess.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
# The library warns that it could not decode a file that is merely empty.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def read_text(path: Path) -> str:
    """Return the whole text of a small file in UTF-8, UTF-16 or Windows-1252."""
    # This import is slow, and a daemon that reads no file should not wait for it.
    from bs4 import UnicodeDammit

    with _open(path) as file:
        data = file.read(_MAX_BYTES + 1)
    text = UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup
    text = io.StringIO(text, newline=None).read()  # Every kind of line end becomes "\n".
    if len(data) > _MAX_BYTES or len(text) > _MAX_CHARACTERS:
        raise StartupError(f"{path} is larger than the limit of {format_size(_MAX_CHARACTERS)}")
    return _check_not_binary(text, path)


def read_lines(path: Path, max_line_bytes: int) -> Iterator[str]:
    """Yield the lines of a file of any size, holding only one line in memory at a time.

    This suits data whose meaningful characters are all ASCII, such as a trace: unless the file is
    UTF-16, a byte that is not valid UTF-8 is read as U+FFFD.
    """
    with _open(path) as file:
        chunks, _ = webencodings.iter_decode(iter(partial(file.read, _CHUNK_BYTES), b""), "utf-8")
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        parts: list[str] = []  # The parts of the current line, which may span many chunks.
        length = 0
        for chunk in chunks:
            for part in io.StringIO(line_ends.decode(_check_not_binary(chunk, path))):
                parts.append(part)
                length += len(part)
                if length > max_line_bytes:
                    limit = format_size(max_line_bytes)
                    raise StartupError(f"{path} has a line larger than the limit of {limit}")
                if part.endswith("\n"):
                    yield "".join(parts)
                    parts, length = [], 0
        if parts:
            yield "".join(parts)


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file's uncompressed bytes. A failure to open or read it becomes a StartupError."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StartupError(f"{path} is a damaged or incomplete gzip file: {error}") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _check_not_binary(text: str, path: Path) -> str:
    if "\0" in text:
        raise StartupError(f"{path} is not text; save it as UTF-8")
    return text
