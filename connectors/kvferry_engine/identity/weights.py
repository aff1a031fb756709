"""Identifies weights by their content, so that new weights under an old path miss the cache."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".gguf"
_READ_BYTES = 4 << 20
_DIGEST_THREADS = 4


def list_files(path: Path, *extra_names: str) -> list[Path]:
    """Return the weight files in the folder `path`, or `path` itself if it is a file.

    The folder's files called `extra_names` come last, and only if the folder has weights.
    """
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = [file for file in path.iterdir() if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
    if not files:
        return []
    extras = (path / name for name in extra_names)
    return sorted(files) + [file for file in extras if file.is_file()]


def digest_of(path: Path, *extra_names: str, in_parallel: bool = True) -> str | None:
    """Return a digest of the files that `list_files` finds, or None if it finds none."""
    files = list_files(path, *extra_names)
    if not files:
        return None
    with ThreadPoolExecutor(_DIGEST_THREADS) as threads:
        map_files = threads.map if in_parallel else map
        return xxh3_128(" ".join(map_files(_digest_of_file, files)).encode()).hexdigest()


def written_since(path: Path, time_ns: int, *extra_names: str) -> bool:
    """Return whether any file that `list_files` finds has changed at or after `time_ns`.

    Files in Hugging Face's cache do not count, since an engine downloads them while it starts.
    """
    files = (file for file in list_files(path, *extra_names) if not _is_in_hub_cache(file))
    return any(changed_at_ns(file) >= time_ns for file in files)


def changed_at_ns(file: Path) -> int:
    """Return when the file last changed, or a symbolic link in its path was last redirected."""
    links = (step for step in (file, *file.parents) if step.is_symlink())
    return max(status.st_ctime_ns for status in (file.stat(), *map(Path.lstat, links)))


def _is_in_hub_cache(file: Path) -> bool:
    return file.resolve().parent.name == "blobs"


def _digest_of_file(file: Path) -> str:
    if _is_in_hub_cache(file):
        # Hugging Face's cache names a large file by its SHA-256, so there is no need to read it.
        blob_name = file.resolve().name
        if re.fullmatch("[0-9a-f]{64}", blob_name):
            return blob_name
    digest, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
