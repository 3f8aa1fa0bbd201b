"""Key-value access to a cache in a directory or under an S3 prefix. Every write replaces one file atomically."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ...common.atomic_io import resolve_path
from ...common.errors import CacheError, ConfigurationError, translate_disk_full_errors

# Zarr readers warn about unknown files in a group but not in an array, so auxiliary files are stored in an array.
LOCK_KEY = "image/value/lock"
HASHES_KEY = "image/value/sources.json"
PROJECTIONS_KEY = "image/value/projections"
ARTIFACTS_KEY = "image/value/artifacts"
# About 30 s in total, which must be less than `lock.LEASE_SECONDS`. The default retries for 15 minutes.
S3_RETRIES = {"max_retries": 16, "initial_delay": "0.25s", "max_delay": "2s"}
_IMPORTING_PID = os.getpid()  # differs in a forked child
_DATA_ERROR_CODES = ("DATA_LOSS", "NOT_FOUND", "FAILED_PRECONDITION", "OUT_OF_RANGE", "INVALID_ARGUMENT")


def _is_data_error(error: ValueError) -> bool:
    """Return whether the tensorstore `error` reports missing or corrupt data, not an unreachable server."""
    return str(error).startswith(_DATA_ERROR_CODES)


def _summarize_error(error: Exception) -> str:
    """Return the cause in a tensorstore `error`, without the specification and call stack that it includes."""
    text = str(error)
    if os_error := re.search(r"OS error \d+: (?:E[A-Z]+ )?([^\]]+)\]", text):
        return os_error[1]
    summary = text.split(" [")[0]
    return summary.rpartition(": ")[2] if summary.startswith("RESOURCE_EXHAUSTED") else summary[:300]


class ByteRange(NamedTuple):
    """`length` bytes of the file `key`, from the offset `start`."""

    key: str
    start: int = 0  # from the end, if negative
    length: int | None = None  # to the end, if None


class Store:
    """The files of a cache.

    Args:
        location: A directory or an s3:// URL.

    Raises:
        ConfigurationError: `location` is a URL with another scheme.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.name = os.fspath(location).rstrip("/") or "/"
        self.is_remote = self.name.startswith("s3://")
        if "://" in self.name and not self.is_remote:
            raise ConfigurationError(f"`cache` must be a directory or an s3:// URL, got {self.name!r}.")
        self.location = self.name if self.is_remote else str(resolve_path(self.name))

    def __reduce__(self) -> tuple[type[Store], tuple[str]]:
        return Store, (self.location,)  # each process opens its own connection, with its own credentials

    def __str__(self) -> str:
        return self.name

    @property
    def stem(self) -> str:
        """The base name, such as 'kitti' for store/kitti.zarr, from which default output names derive."""
        return PurePath(self.location).name.removesuffix(".zarr")

    def _build_kvstore_spec(self) -> dict[str, Any]:
        if not self.is_remote:
            return {"driver": "file", "path": f"{self.location}/"}
        bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or ""
        # The bucket may be in another region than the user's. It is detected, but only in the main AWS partition.
        needs_region = endpoint or region.startswith(("cn-", "us-gov-"))
        settings = {"endpoint": endpoint, "aws_region": region if needs_region else None}
        return {
            "driver": "s3",
            "bucket": bucket,
            "path": f"{prefix}/" if prefix else "",
            "s3_request_retries": S3_RETRIES,
        } | {key: value for key, value in settings.items() if value}

    @cached_property
    def kvstore(self) -> Any:
        """A tensorstore key-value store, for writing and for S3."""
        import tensorstore as ts  # imported lazily: local reads do not need it

        with self.translate_io_errors("open"):
            return ts.KvStore.open(self._build_kvstore_spec()).result()

    @contextmanager
    def translate_io_errors(self, operation: str) -> Iterator[None]:
        """Re-raise a failure of the disk or server during `operation` as a DiskFullError or a CacheError."""
        try:
            with translate_disk_full_errors(self):
                yield
        except (ValueError, OSError) as error:
            hint = "the endpoint, bucket and credentials" if self.is_remote else "the path and its permissions"
            raise CacheError(
                f"Cannot {operation} the cache {self}: {_summarize_error(error)}. Check {hint}, then run the same "
                "command again. What was already stored is kept."
            ) from error

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes | None]:
        """Yield the bytes of each of `ranges`, or None if its file is missing or too short. S3 reads are concurrent."""
        with self.translate_io_errors("read"):
            yield from self._read_remote_ranges(ranges) if self.is_remote else map(self._read_file, ranges)

    def _read_file(self, byte_range: ByteRange) -> bytes | None:
        try:
            with open(f"{self.location}/{byte_range.key}", "rb", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                if abs(byte_range.start) + (byte_range.length or 0) > size:
                    return None
                file.seek(byte_range.start, os.SEEK_END if byte_range.start < 0 else os.SEEK_SET)
                return file.read(byte_range.length or -1)
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return None

    def _read_remote_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes | None]:
        if os.getpid() != _IMPORTING_PID:  # tensorstore's threads do not survive a fork
            raise ConfigurationError(
                f'{self} cannot be read in a forked process. Pass multiprocessing_context="spawn".'
            )
        requests = [
            self.kvstore.read(key, byte_range=slice(start, length and start + length)) for key, start, length in ranges
        ]
        for request in requests:
            try:
                result = request.result()
            except ValueError as error:
                if not _is_data_error(error):
                    raise
                result = None
            yield result.value if result and result.state == "value" else None

    def read_many(self, keys: Iterable[str]) -> list[bytes | None]:
        """Return the content of each of the files `keys`, or None for a missing one."""
        return list(self.read_ranges(map(ByteRange, keys)))

    def read(self, key: str) -> bytes | None:
        """Return the content of the file `key`, or None if it is missing."""
        return self.read_many([key])[0]

    def write_many(self, values: dict[str, bytes]) -> None:
        """Write the files `values`, a mapping from key to content, concurrently."""
        with self.translate_io_errors("write"):
            for future in [self.kvstore.write(key, value) for key, value in values.items()]:
                future.result()

    def write_json(self, key: str, content: object) -> None:
        """Write `content` as JSON to `key`, unless the file is identical, so that a no-op command modifies nothing."""
        encoded = json.dumps(content, sort_keys=True).encode()
        if self.read(key) != encoded:
            self.write_many({key: encoded})

    def write_group(self, path: str, attributes: dict[str, Any] | None = None) -> None:
        """Write the metadata of the Zarr group `path`, with `attributes`."""
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
        self.write_json(f"{path}/zarr.json".lstrip("/"), group)

    def list_keys(self, directory: str = "") -> list[str]:
        """Return every key below `directory`, relative to it."""
        with self.translate_io_errors("list"):
            return [key.decode() for key in (self.kvstore / (f"{directory}/" if directory else "")).list().result()]

    def count_bytes(self, directory: str) -> int | None:
        """Return the total bytes below `directory`, or None in S3, where tensorstore does not list sizes."""
        if self.is_remote:
            return None
        with self.translate_io_errors("list"):
            return sum(Path(self.location, directory, key).stat().st_size for key in self.list_keys(directory))

    def delete_directory(self, directory: str) -> None:
        """Delete `directory` and all files below it."""
        with self.translate_io_errors("delete from"):
            self.kvstore.delete_range(
                self.kvstore.KeyRange(f"{directory}/", f"{directory}0")
            ).result()  # "0" follows "/"
        if not self.is_remote:  # tensorstore leaves empty directories, which Zarr readers warn about
            for path, _, _ in os.walk(f"{self.location}/{directory}", topdown=False):
                with suppress(OSError):
                    os.rmdir(path)

    def is_unused(self) -> bool:
        """Return whether the location is empty, apart from files that an extraction writes before its first commit."""
        if self.is_remote:
            prefixes = f"{PROJECTIONS_KEY}/", f"{ARTIFACTS_KEY}/"
            return all(key == LOCK_KEY or key.startswith(prefixes) for key in self.list_keys())
        path = Path(self.location)
        # tensorstore writes through `NAME.__lock`, which a killed process can leave behind.
        generated_paths = {path / "zarr.json.__lock", path / LOCK_KEY, *(path / LOCK_KEY).parents}
        generated_paths |= {path / PROJECTIONS_KEY, *(path / PROJECTIONS_KEY).glob("*.safetensors*")}
        generated_paths |= {path / ARTIFACTS_KEY, *(path / ARTIFACTS_KEY).rglob("*")}
        return not path.exists() or (path.is_dir() and all(child in generated_paths for child in path.rglob("*")))
