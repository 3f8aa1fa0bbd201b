"""Finding the files of one bag, and reading messages from them."""

import re
import shutil
from collections.abc import Iterator
from compression import zstd
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from ....common.errors import (
    DataError,
    ResourceError,
    format_truncated_list,
    translate_disk_full_errors,
    translate_errors,
)
from ...media.files import make_natural_sort_key, translate_read_errors
from ..capture import BAG_SUFFIXES

METADATA_NAME = "metadata.yaml"
_METADATA_KEY = "rosbag2_bagfile_information"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_DATE_TIME = re.compile(r"_?[0-9]{4}([-_][0-9]{2}){5}")

type Record = tuple[Any, int, bytes]  # connection, record time and serialized message


def _get_uncompressed_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() == ".zstd" else path.name)


def _get_storage_suffix(path: Path) -> str:
    return _get_uncompressed_name(path).suffix.lower()


def _list_metadata_files(directory: Path) -> list[Path]:
    """Return the files that the ROS 2 metadata in `directory` lists, or an empty list if it has none."""
    metadata_path = directory / METADATA_NAME
    with translate_read_errors(metadata_path, "ROS 2 bag metadata", yaml.YAMLError, TypeError):
        if not metadata_path.is_file() or _METADATA_KEY.encode() not in (content := metadata_path.read_bytes()):
            return []
        paths = [directory / Path(name).name for name in yaml.safe_load(content)[_METADATA_KEY]["relative_file_paths"]]
    if missing_names := [path.name for path in paths if not path.is_file()]:
        raise DataError(
            f"{metadata_path} lists files that are missing: {format_truncated_list(missing_names)}. Copy them, or "
            "run `ros2 bag reindex`."
        )
    return paths


def _parse_split_name(path: Path) -> tuple[str, int | None]:
    """Return the recording name and the split index of NAME[_DATE][_INDEX] or INDEX_NAME_DATE."""
    stem = _get_uncompressed_name(path).stem
    has_leading_index = _DATE_TIME.search(stem) and _get_storage_suffix(path) != ".bag"
    stem = _DATE_TIME.sub("", stem)
    match = has_leading_index and re.fullmatch("(?P<index>[0-9]+)_(?P<name>.*)", stem)
    match = match or re.fullmatch("(?P<name>.*)_(?P<index>[0-9]+)", stem)
    return (match["name"], int(match["index"])) if match else (stem, None)


def _get_split_index(path: Path) -> int:
    return _parse_split_name(path)[1] or 0


def _is_split_recording(paths: list[Path]) -> bool:
    split_names = list(map(_parse_split_name, paths))
    return (
        len({(name, _get_storage_suffix(path)) for (name, _), path in zip(split_names, paths, strict=True)}) == 1
        and len(set(split_names)) == len(paths)
        and not any(map(Path.is_dir, paths))
    )


def is_bag_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a bag's storage file."""
    return _get_storage_suffix(path) in BAG_SUFFIXES


def is_ros1_file(path: Path) -> bool:
    """Return whether the storage file `path` is of a ROS 1 bag."""
    return _get_storage_suffix(path) == ".bag"


def group_bag_files(paths: list[Path]) -> list[list[Path]]:
    """Return the files of each recording among `paths`, which are the storage files of one directory."""
    if metadata_files := _list_metadata_files(paths[0].parent):
        return [metadata_files]
    if _is_split_recording(paths):
        return [sorted(paths, key=_get_split_index)]
    return [[path] for path in paths]


def find_bags(root: Path) -> list[Path]:
    """Find the storage files of the bag at `root`.

    Args:
        root: A storage file, a ROS 2 bag's directory or its metadata.yaml, or a directory of split files.

    Returns:
        The files of the one recording in order, or an empty list if `root` is not a bag.

    Raises:
        DataError: `root` contains several recordings, or a file that its metadata lists is missing.
    """
    if root.is_file() and root.name != METADATA_NAME:
        return [root] if is_bag_file(root) else []
    if (paths := _list_metadata_files(root.parent if root.is_file() else root)) or root.is_file():
        return paths
    with translate_read_errors(root, "a directory"):
        paths = sorted(root.iterdir(), key=lambda path: make_natural_sort_key(path.name))
    paths = [path for path in paths if is_bag_file(path) and not path.name.startswith(".")]
    if len(paths) > 1 and not _is_split_recording(paths):
        raise DataError(
            f"{root} holds several recordings: {format_truncated_list([path.name for path in paths])}. Name one, or "
            "move the files of one split recording into their own directory."
        )
    paths.sort(key=_get_split_index)
    return find_bags(paths[0]) if paths and paths[0].is_dir() else paths


@contextmanager
def _translate_bag_errors(path: Path) -> Iterator[None]:
    hint = "If it is truncated, copy it again or repair it with `rosbag reindex` or `ros2 bag reindex`."
    # rosbags propagates the exceptions of SQLite, struct and its decompressors.
    with translate_errors(f"Cannot read {path} as a ROS bag", hint, Exception):
        yield


def _find_connections(reader: Any, topics: tuple[str, ...]) -> list[Any]:
    return [connection for connection in reader.connections if connection.topic in topics]


def _iterate_file_records(file_reader: Any, connections: list[Any]) -> Iterator[Record]:
    """Yield the records of `connections` in file order. The public interface of rosbags sorts them by time."""
    if hasattr(file_reader, "indexes"):  # ROS 1: add an index in file order, under an unused connection id
        entries = (entry for connection in connections for entry in file_reader.indexes[connection.id])
        file_reader.indexes[-1] = sorted(entries, key=lambda entry: (entry.chunk_pos, entry.offset))
        yield from file_reader.messages([connections[0]._replace(id=-1)])
    elif hasattr(file_reader.storage, "dbconn"):  # SQLite
        connections_by_id = {connection.id: connection for connection in connections}
        placeholders = ",".join("?" * len(connections_by_id))
        query = f"SELECT topic_id, timestamp, data FROM messages WHERE topic_id IN ({placeholders}) ORDER BY rowid"
        for topic_id, record_time, data in file_reader.storage.dbconn.execute(query, list(connections_by_id)):
            yield connections_by_id[topic_id], record_time, data
    else:  # MCAP
        yield from file_reader.storage.messages_scan(connections)


class BagReader:
    """The messages of an open bag. Read failures are raised as DataError.

    Attributes:
        path: The storage file, or the directory of a split bag, for error messages.
        message_types: The type name without its package, such as "Image", of each topic that has messages.
        message_counts: The number of messages of each of those topics.
    """

    def __init__(self, reader: Any, path: Path) -> None:
        self.path, self._reader = path, reader
        topics = {name: topic for name, topic in reader.topics.items() if topic.msgcount}
        self.message_types = {name: (topic.msgtype or "").rpartition("/")[2] for name, topic in topics.items()}
        self.message_counts = {name: topic.msgcount for name, topic in topics.items()}
        self._first_messages: dict[str, Any] = {}

    def reopen(self) -> AbstractContextManager[BagReader]:
        """Open the same files again, for an iteration that is concurrent with one of this reader."""
        return _open_readable_files(self._reader.paths, self.path)

    def iterate_messages(self, *topics: str, start: int | None = None) -> Iterator[tuple[str, int, Any]]:
        """Yield the topic, the record time in nanoseconds and the message, for `topics` from record time `start`."""
        if connections := _find_connections(self._reader, topics):
            yield from self._deserialize_records(self._reader.messages(connections, start))

    def iterate_in_write_order(self, *topics: str) -> Iterator[tuple[str, int, Any]]:
        """Like `iterate_messages`, in the order of writing, which survives a reset of the recorder's clock.

        No other messages may be read until the iteration ends.
        """
        for file_reader in self._reader.readers:
            if connections := _find_connections(file_reader, topics):
                yield from self._deserialize_records(_iterate_file_records(file_reader, connections))

    def _deserialize_records(self, records: Iterator[Record]) -> Iterator[tuple[str, int, Any]]:
        with _translate_bag_errors(self.path):
            for connection, record_time, data in records:
                # ROS 2's per-message compression. A CDR message starts with a zero byte instead.
                if self._reader.is2 and data[:4] == _ZSTD_MAGIC:
                    data = zstd.decompress(data)
                yield connection.topic, record_time, self._reader.deserialize(data, connection.msgtype)

    def read_first_message(self, topic: str) -> Any:
        """Return the first message of `topic`, which must be in `message_types`."""
        if topic not in self._first_messages:
            if (entry := next(self.iterate_messages(topic), None)) is None:
                raise DataError(f"The index of {self.path} lists {topic}, which has no message. Reindex the bag.")
            self._first_messages[topic] = entry[2]
        return self._first_messages[topic]


def _prepare_file(path: Path, temporary_path: Path) -> Path:
    """Return `path` in a form that rosbags opens: uncompressed, and with a lower-case suffix."""
    if path.suffix.lower() == ".zstd":
        with (
            _translate_bag_errors(path),
            translate_disk_full_errors(temporary_path),
            zstd.open(path) as source,
            temporary_path.open("wb") as destination,
        ):
            shutil.copyfileobj(source, destination)
    elif path.suffix != temporary_path.suffix:
        temporary_path.symlink_to(path.absolute())
    else:
        return path
    return temporary_path


def require_rosbags(cause: str) -> None:
    """Raise ResourceError, with a message that starts with `cause`, if rosbags is not installed."""
    with translate_errors(
        f"{cause}, which needs rosbags", "Run: pip install rosbags", ImportError, error_type=ResourceError
    ):
        import rosbags.highlevel  # noqa: F401


@contextmanager
def _open_readable_files(paths: list[Path], bag_path: Path) -> Iterator[BagReader]:
    from rosbags.highlevel import AnyReader
    from rosbags.typesys import Stores, get_typestore

    with ExitStack() as stack:
        with _translate_bag_errors(bag_path):
            reader = stack.enter_context(AnyReader(paths, default_typestore=get_typestore(Stores.LATEST)))
        yield BagReader(reader, bag_path)


@contextmanager
def open_bag(paths: list[Path], temporary_directory: Path) -> Iterator[BagReader]:
    """Open the storage files `paths` as one bag.

    Args:
        paths: The result of `find_bags`.
        temporary_directory: Receives the decompressed copy of each .zstd file. The caller removes it.

    Yields:
        The reader.

    Raises:
        ResourceError: rosbags is not installed, or the disk is full.
        DataError: A file is corrupt.
    """
    require_rosbags(f"{paths[0]} is a ROS bag")
    readable_paths = [
        _prepare_file(path, temporary_directory / f"{index}{_get_storage_suffix(path)}")
        for index, path in enumerate(paths)
    ]
    with _open_readable_files(readable_paths, paths[0] if len(paths) == 1 else paths[0].parent) as reader:
        yield reader
