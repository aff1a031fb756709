"""Makes the requests to an S3 bucket, through obstore. No other module sees the credentials."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from obstore.exceptions import BaseError
from obstore.store import S3Store

from kvferry.daemon.settings import StartupError
from kvferry.errors import IoError
from kvferry.validation import limits
from kvferry_worker.backends.object_store.object_format import ObjectName

_KEY_VARIABLES = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
# Each row has a pattern of variables' names, the form of their values, and that form in words.
_VARIABLE_SYNTAX = [
    (
        r"AWS_ENDPOINT(_URL(_S3)?)?",
        r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[\w./-]*)?",
        "a URL such as https://HOST or http://HOST:9000, with no user name or password",
    ),
    (r"AWS_(DEFAULT_)?REGION", r"[\w-]+", "a name such as eu-west-1"),
    (r"AWS_(ACCESS_KEY_ID|SESSION_TOKEN)", r"[!-~]+", "one word of visible ASCII characters"),
]
_NAMES_PER_PAGE = 1000  # S3 returns no more for one request.
_RETRIES = 2
# This finds S3's error code, or else the cause of a failed connection, in an error's details.
_CAUSE = re.compile(r"<Code>(\w+)</Code>|kind: (Connection\w+)|(dns error|InvalidCertificate)")
_CURES = {
    "NoSuchBucket": "Create the bucket, or correct its name in --object-store",
    "InvalidAccessKeyId": "Check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "Check AWS_SECRET_ACCESS_KEY",
    "AccessDenied": "The keys must be allowed to list, read, write and delete under the prefix",
}


class StoredObject(NamedTuple):
    """An object as a listing shows it."""

    name: ObjectName
    size: int


class Bucket:
    """Owns the connections to the objects below one prefix of a bucket.

    Its methods raise IoError, with a message that is safe to log. If the cause is that an object
    is missing or too short, the error's metadata names its `batch`.
    """

    def __init__(self, url: str, timeout_s: float, cloud_credentials: bool) -> None:
        """Take the endpoint, region and keys from the AWS_* variables. This makes no request."""
        _clean_variables()
        # Without keys, obstore would ask the cloud's metadata service for them.
        if not cloud_credentials and not all(map(os.environ.get, _KEY_VARIABLES)):
            raise StartupError(
                f"--object-store needs {' and '.join(_KEY_VARIABLES)} in the environment. To get"
                " credentials from the cloud instead, add --object-store-cloud-credentials"
            )
        self._url = url
        try:
            self._store = _connect(url, timeout_s)
            # Nobody waits for an upload, so it may take longer.
            self._store_for_uploads = _connect(url, limits.UPLOAD_TIMEOUT_S)
        except (BaseError, ValueError) as error:
            raise StartupError(f"the AWS_* variables are not valid: {_describe(error)}") from None

    async def put(self, name: ObjectName, data: memoryview) -> None:
        """Write an object in a single request, so that it appears whole or not at all."""
        with self._as_io_error("write to"):
            await self._store_for_uploads.put_async(name.path, data, use_multipart=False)

    async def get(self, name: ObjectName, start: int, end: int) -> memoryview:
        """Return a range of an object's bytes. It is shorter if the object ends within it."""
        with self._as_io_error("read from", name):
            return memoryview(await self._store.get_range_async(name.path, start=start, end=end))

    async def list(self, folder: str, after: str = "") -> AsyncIterator[StoredObject]:
        """Yield our objects in a folder whose paths within it sort after `after`."""
        offset = f"{folder}/{after}" if after else None
        with self._as_io_error("list"):
            async for page in self._store.list(folder, offset=offset, chunk_size=_NAMES_PER_PAGE):
                for entry in page:
                    if name := ObjectName.parse(entry["path"]):
                        yield StoredObject(name, entry["size"])

    async def delete(self, names: Sequence[ObjectName]) -> None:
        with self._as_io_error("delete from"):
            await self._store.delete_async([name.path for name in names])

    @contextlib.contextmanager
    def _as_io_error(self, action: str, name: ObjectName | None = None) -> Iterator[None]:
        """Turn obstore's errors into IoError."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - even a panic of obstore costs only hits
            why = _describe(error)
            is_gone = isinstance(error, FileNotFoundError) or "InvalidRange" in why
            metadata = {"batch": name.batch} if name and is_gone else {}
            raise IoError(f"cannot {action} {self._url}: {why}", **metadata) from None


def _clean_variables() -> None:
    """Strip the AWS_* variables, and refuse values that would make obstore panic at each request.

    A value that came from a file, as a Kubernetes secret does, often ends in a line feed.
    """
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if value := os.environ.pop(name).strip():
            os.environ[name] = value
            for names, form, in_words in _VARIABLE_SYNTAX:
                if re.fullmatch(names, name) and not re.fullmatch(form, value, re.ASCII | re.I):
                    raise StartupError(f"{name} must be {in_words}")


def _connect(url: str, timeout_s: float) -> S3Store:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    timeout = timedelta(seconds=timeout_s)
    return S3Store(
        bucket,
        prefix=prefix or None,
        # HTTP is used only if the operator names an endpoint that starts with http://.
        client_options={"allow_http": True, "timeout": timeout, "connect_timeout": timeout},
        retry_config={"max_retries": _RETRIES, "retry_timeout": timeout / 2},
    )


def _describe(error: Exception) -> str:
    """Return an error's summary, without the server's response, which may quote the access key."""
    text = str(error)
    summary = re.split(r"[\n<]", text, maxsplit=1)[0].rstrip(": ")
    if not (found := _CAUSE.search(text)):
        return summary
    cause = "".join(found.groups(""))
    return f"{cause} ({summary})" + (f". {_CURES[cause]}" if cause in _CURES else "")
