"""Users' text files are read the same however they were saved."""

import codecs
import gzip

import pytest

from kvferry.daemon import text
from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_lines, read_text

ENCODINGS = {
    "utf-8": lambda content: content.encode(),
    "utf-8 with a mark": lambda content: content.encode("utf-8-sig"),
    "utf-16-le": lambda content: codecs.BOM_UTF16_LE + content.encode("utf-16-le"),
    "utf-16-be": lambda content: codecs.BOM_UTF16_BE + content.encode("utf-16-be"),
    "windows-1252": lambda content: content.encode("cp1252"),
    "gzip": lambda content: gzip.compress(content.encode("utf-16")),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("content", ["\n", "é", 'dir = "/données/€…"\n\nlast\n'])
def test_a_small_file_keeps_every_character(tmp_path, encoding, line_end, content):
    (file := tmp_path / "file").write_bytes(ENCODINGS[encoding](content.replace("\n", line_end)))
    assert read_text(file) == content


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("chunk_bytes", [1, 3, 1000])
def test_lines_do_not_depend_on_where_chunks_end(
    tmp_path, monkeypatch, encoding, line_end, chunk_bytes
):
    monkeypatch.setattr(text, "_CHUNK_BYTES", chunk_bytes)
    lines = ["first\n", "\n", "form\ffeed\n", "last"]
    content = "".join(lines).replace("\n", line_end)
    (file := tmp_path / "file").write_bytes(ENCODINGS[encoding](content))
    assert list(read_lines(file, 10)) == lines
    with pytest.raises(StartupError, match="a line larger than the limit of 9 B"):
        list(read_lines(file, 9))


@pytest.mark.parametrize("length", [11, 1000])
def test_the_size_limit_applies_to_the_uncompressed_text(tmp_path, monkeypatch, length):
    monkeypatch.setattr(text, "_MAX_CHARACTERS", 10)
    monkeypatch.setattr(text, "_MAX_BYTES", 40)
    (file := tmp_path / "file").write_bytes(gzip.compress(b"x" * length))
    with pytest.raises(StartupError, match="larger than the limit of 10 B"):
        read_text(file)


@pytest.mark.parametrize("read", [read_text, lambda file: list(read_lines(file, 100))])
def test_utf_16_without_a_byte_order_mark_is_refused(tmp_path, read):
    (file := tmp_path / "file").write_text("ranks = 2", "utf-16-le")
    with pytest.raises(StartupError, match="is not text; save it as UTF-8"):
        read(file)
