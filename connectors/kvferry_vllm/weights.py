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


def digest_of(path: Path, *also: str, in_parallel: bool = True) -> str | None:
    """A digest of the content of `files_of`, or None if there are no such files."""
    if not (files := files_of(path, *also)):
        return None
    with ThreadPoolExecutor(4) as threads:
        digests = (threads.map if in_parallel else map)(_digest_of_file, files)
        return xxh3_128(" ".join(digests).encode()).hexdigest()


def written_since(path: Path, time_ns: int) -> bool:
    """Whether any of the weights has been written or replaced since then, except by a download."""
    files = (file for file in files_of(path) if not _is_in_hub_cache(file))
    return any(changed_at_ns(file) >= time_ns for file in files)


def changed_at_ns(file: Path) -> int:
    """When the file last changed, or a link on the way to it was last pointed elsewhere."""
    links = (step for step in (file, *file.parents) if step.is_symlink())
    return max(status.st_ctime_ns for status in (file.stat(), *map(Path.lstat, links)))


def _is_in_hub_cache(file: Path) -> bool:
    return file.resolve().parent.name == "blobs"


def _digest_of_file(file: Path) -> str:
    if _is_in_hub_cache(file) and re.fullmatch("[0-9a-f]{64}", name := file.resolve().name):
        return name  # Hugging Face's cache has named it by its SHA-256
    digest, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
