"""obstore's own parallel reads, with no checksums and no copy into an engine's memory."""

import asyncio
from typing import Self

from obstore.store import S3Store

from kvferry_bench.measurement.timing import wall_seconds


class ObstoreReads:
    """Reads the objects under a URL. Leaving the context deletes them all."""

    def __init__(self, url: str) -> None:
        self._store = S3Store.from_url(url, client_options={"allow_http": True})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.delete(list(self.sizes()))

    def sizes(self) -> dict[str, int]:
        """Return each object's size, by its path."""
        return {entry["path"]: entry["size"] for entry in self._store.list().collect()}

    def bandwidth(self, request_bytes: int, connections: int, sizes: dict[str, int]) -> float:
        """Read these objects in ranges, so many at a time, and return the GB/s."""

        async def read(path: str, start: int, limit: asyncio.Semaphore) -> None:
            async with limit:
                await self._store.get_range_async(path, start=start, length=request_bytes)

        async def read_all() -> None:
            limit = asyncio.Semaphore(connections)
            ranges = ((p, at) for p, size in sizes.items() for at in range(0, size, request_bytes))
            await asyncio.gather(*(read(path, start, limit) for path, start in ranges))

        return sum(sizes.values()) / wall_seconds(lambda: asyncio.run(read_all())) / 1e9
