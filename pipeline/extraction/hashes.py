"""Digests of a dataset's files. They depend only on content, so a moved or copied dataset keeps its digests."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import xxhash

from ...common.atomic_io import hash_file
from ...common.hashing import compute_digest
from ...common.progress import create_progress_bar
from ..cache.store import HASHES_KEY, Store
from ..datasets.base import Frame, Source

UNREADABLE = "unreadable"
MAX_REHASH_BYTES = 256 * 2**20  # a larger file contains many frames, and would be rehashed for each shard
CAMERA_REVISION = 2  # increment when a reader derives a different camera from the same files
HASH_THREAD_COUNT = 8
HASH_BATCH_SIZE = 64


def _list_frame_files(frame: Frame) -> list[str]:
    sources = frame.image, frame.calibration, *frame.ground_truths.values(), *frame.extras.values()
    return list(dict.fromkeys(path for source in sources for path in source.files))


class FileHashes:
    """A cache of content hashes. A file is rehashed only when its signature (size, timestamps and inode) changes.

    A deferred entry has a signature but no hash, until the worker that decodes the file has hashed it.

    Args:
        root: The dataset's root directory.
        entries: "SIGNATURE HASH" for each file, by path relative to `root`.
    """

    def __init__(self, root: Path, entries: dict[str, str]) -> None:
        self.root = root
        self.entries = entries

    @classmethod
    def load(cls, root: Path, store: Store) -> FileHashes:
        """Return the hashes saved in `store` for the files under `root`. A corrupt record only causes rehashing."""
        with suppress(ValueError, TypeError):
            return cls(root, dict(json.loads(store.read(HASHES_KEY) or b"{}")))
        return cls(root, {})

    def save(self, store: Store) -> None:
        """Write the entries that are not deferred to `store`."""
        store.write_json(HASHES_KEY, {path: entry for path, entry in self.entries.items() if self._get_hash(path)})

    def select_frames(self, frames: Iterable[Frame]) -> FileHashes:
        """Return a copy with only the entries of `frames`."""
        paths = (path for frame in frames for path in _list_frame_files(frame))
        return FileHashes(self.root, {path: self.entries[path] for path in paths})

    def refresh_entries(self, frames: Iterable[Frame], deferrable_ids: Collection[str] = ()) -> None:
        """Hash the new and changed files.

        Args:
            frames: The frames whose files are checked.
            deferrable_ids: The frames whose hashing is left to a worker, except for files that frames share.
        """
        reference_counts, required_paths = Counter[str](), set[str]()
        for frame in frames:
            paths = _list_frame_files(frame)
            reference_counts.update(paths)
            if frame.id not in deferrable_ids:
                required_paths.update(paths)
        paths_to_hash = []
        for path, reference_count in reference_counts.items():
            if self._is_unchanged(path):
                continue
            if path in required_paths or reference_count > 1:
                paths_to_hash.append(path)
            else:
                self.entries[path] = f"{self._read_signature(path)} "
        self._hash_files(paths_to_hash)

    def compute_source_digests(self, sources: Sequence[Source]) -> list[str]:
        """Return the digest of each of `sources`, after hashing their new and changed files."""
        paths = dict.fromkeys(path for source in sources for path in source.files)
        self._hash_files([path for path in paths if not (self._is_unchanged(path) and self._get_hash(path))])
        return list(map(self._compute_source_digest, sources))

    def _hash_files(self, paths: Sequence[str]) -> None:
        with (
            ThreadPoolExecutor(HASH_THREAD_COUNT) as executor,
            create_progress_bar("hash", len(paths), "file") as progress_bar,
        ):
            for batch in batched(paths, HASH_BATCH_SIZE, strict=False):
                self.entries.update(zip(batch, executor.map(self._compute_entry, batch), strict=True))
                progress_bar.update(len(batch))

    def list_deferred_paths(self, frame: Frame) -> list[str]:
        """Return the files of `frame` that have no hash yet."""
        return [path for path in _list_frame_files(frame) if not self._get_hash(path)]

    def hash_deferred_files(self, frame: Frame) -> None:
        """Hash the deferred files of `frame`. A worker calls this just before decoding them."""
        self.entries.update({path: self._compute_entry(path) for path in self.list_deferred_paths(frame)})

    def matches_digest(self, source: Source, expected_digest: str) -> bool:
        """Return whether `source` still has `expected_digest`. A worker calls this after decoding it."""
        for path in source.files:
            if self._is_unchanged(path):
                continue
            file = self.root / path
            if not (file.exists() and file.stat().st_size > MAX_REHASH_BYTES):
                self.entries[path] = self._compute_entry(path)
        return self._compute_source_digest(source) == expected_digest

    def merge_worker_hashes(self, frame: Frame, worker_hashes: FileHashes) -> str | None:
        """Complete the deferred entries of `frame` from `worker_hashes`.

        Returns:
            The first path that has changed since it was listed or differs from the worker's copy, or None.
        """
        for path in self.list_deferred_paths(frame):
            if not self._is_unchanged(path):  # the frame's geometry was read from the previous content
                return path
            entry = worker_hashes.entries[path]
            if not entry.startswith(self.entries[path]):  # a file's signature may differ between machines
                entry = self._compute_entry(path)
            if entry.partition(" ")[2] != worker_hashes._get_hash(path):
                return path
            self.entries[path] = entry
        return None

    def compute_row_digests(self, frame: Frame) -> dict[str, Any]:
        """Return the digest fields of the FrameRecord of `frame`, with placeholders if any hash is deferred."""
        if self.list_deferred_paths(frame):
            placeholder = compute_digest(frame.id)  # matches no file, so the frame is stale in every layer
            return {
                "image_digest": placeholder,
                "source_digest": "",
                "truths": dict.fromkeys(frame.ground_truths, placeholder),
                "extras": dict.fromkeys(frame.extras, placeholder),
            }
        image_digest = self._compute_source_digest(frame.image)
        ground_truth_digests = {
            name: self._compute_source_digest(source) for name, source in frame.ground_truths.items()
        }
        calibration_digest = self._compute_source_digest(frame.calibration)
        return {
            "image_digest": image_digest,
            "source_digest": compute_digest(image_digest, ground_truth_digests, calibration_digest, CAMERA_REVISION),
            "truths": ground_truth_digests,
            "extras": {name: self._compute_source_digest(source) for name, source in frame.extras.items()},
        }

    def _compute_source_digest(self, source: Source) -> str:
        return compute_digest([self._get_hash(path) for path in source.files], source.settings)

    def _get_hash(self, path: str) -> str:
        return self.entries[path].partition(" ")[2]

    def _read_signature(self, path: str) -> str:
        # ctime and the inode detect an edit that restores the modification time, as `cp -p` and `rsync -t` do.
        try:
            status = os.stat(f"{self.root}/{path}")
        except OSError:
            return UNREADABLE
        return xxhash.xxh3_64_hexdigest(
            b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        )

    def _is_unchanged(self, path: str) -> bool:
        return self.entries.get(path, "").partition(" ")[0] == self._read_signature(path)

    def _compute_entry(self, path: str) -> str:
        signature = self._read_signature(path)  # read first, so that the next check detects an edit during hashing
        try:
            return f"{signature} {hash_file(self.root / path)}"
        except OSError:
            return f"- {UNREADABLE}"  # decoding reports the cause


def format_changed_file_error(path: Path) -> str:
    """Return the error message for the file `path`, whose content does not match its listed digest."""
    return f"{path} changed after it was listed, or a worker has a different copy of it."
