"""Names weights by their content, so that new ones under an old path miss."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".gguf"
_READ_BYTES = 4 << 20


def files_of(path: Path, *also: str) -> list[Path]:
    """A file, or the weights in a folder and, if it has any, the files named `also`."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES and file.is_file())
    return files and [*files, *filter(Path.is_file, (path / name for name in also))]


def digest_of(path: Path, *also: str) -> str | None:
    if not (files := files_of(path, *also)):
        return None
    with ThreadPoolExecutor(4) as threads:
        return xxh3_128(" ".join(threads.map(_digest_of_file, files)).encode()).hexdigest()


def _digest_of_file(file: Path) -> str:
    target = file.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # Hugging Face's cache has named it by its SHA-256
    digest, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
