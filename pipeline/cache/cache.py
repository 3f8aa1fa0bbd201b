"""An open cache: a snapshot of its manifest and frame table, with the storage of each layer."""

import os
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from ...common.errors import CacheError, ConfigurationError, format_count, format_truncated_list
from ...common.hashing import compute_digest
from ..datasets.base import SPLITS
from .frame_table import DamagedTableError, FrameRecord, compute_table_name, read_table, write_table
from .layers import CueLayer, DepthLayer, ExtraLayer, GroundTruthLayer, ImageLayer
from .manifest import Manifest, read_manifest, write_manifest
from .shards import LayerStorage
from .store import Store

MAX_CHUNK_SIDE = 2048  # pixels; larger ground truth spans several chunks


class Cache:
    """A snapshot of a cache's state. Use `open` for the committed one.

    Args:
        store: The directory or S3 prefix.
        manifest: The root metadata.
        rows: The frame table, indexed by slot.
        table_stored: Whether `store` already holds the table of `rows`.
    """

    def __init__(self, store: Store, manifest: Manifest, rows: list[FrameRecord], table_stored: bool = True) -> None:
        self.store, self.manifest, self.rows, self.table_stored = store, manifest, rows, table_stored
        self.image = LayerStorage(store, manifest, ImageLayer(manifest))
        self.depth = LayerStorage(store, manifest, DepthLayer(manifest))
        self.truths = {
            name: LayerStorage(store, manifest, GroundTruthLayer(manifest, name)) for name in manifest.truths
        }
        self.extras = {name: LayerStorage(store, manifest, ExtraLayer(manifest, name)) for name in manifest.extras}
        self.versions = {key: LayerStorage(store, manifest, CueLayer(manifest, key)) for key in manifest.versions}

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Cache:
        """Open the committed state of the cache at `location`, a directory or an s3:// URL.

        Raises:
            CacheError: The cache is missing, damaged or of an unsupported format.
        """
        store = Store(location)
        if (manifest := read_manifest(store)) is None:
            raise CacheError(f"Cache not found: {store} has no zarr.json. Run `thirdeye extract`, or correct the path.")
        try:
            return cls(store, manifest, read_table(store, manifest.table))
        except DamagedTableError:
            if read_manifest(store) == manifest:
                raise
            return cls.open(location)  # an extraction replaced the table between the two reads

    @property
    def source_layers(self) -> list[LayerStorage]:
        """The layers that are decoded from the dataset's files."""
        return [self.image, self.depth, *self.truths.values(), *self.extras.values()]

    @property
    def layers(self) -> list[LayerStorage]:
        """All layers, including superseded cue versions."""
        return [*self.source_layers, *self.versions.values()]

    def list_frames(self, split: str | None = None) -> list[FrameRecord]:
        """Return the active frames of `split`, or of all splits if it is None, in slot order.

        Raises:
            ConfigurationError: `split` is unknown.
        """
        if split not in (None, *SPLITS):
            raise ConfigurationError(f"`split` must be one of {', '.join(SPLITS)}, got {split!r}.")
        return [row for row in self.rows if row.is_active and split in (None, row.split)]

    def get_cue_layers(self, fingerprints: dict[str, str] | None = None) -> dict[str, LayerStorage[CueLayer]]:
        """Return the storage of each cue version in `fingerprints` (by default the current ones), sorted by name.

        Raises:
            CacheError: The cache does not hold one of the versions.
        """
        fingerprints = self.manifest.cues if fingerprints is None else fingerprints
        if missing := [f"{name} {key}" for name, key in fingerprints.items() if key not in self.versions]:
            raise CacheError(
                f"{self.store} does not hold the cues that the run trained on: {format_truncated_list(missing)}. "
                "Extract them with the specialists in run.json, or use the current cues with `current_cues=True`."
            )
        return {name: self.versions[key] for name, key in sorted(fingerprints.items())}

    def format_extract_command(self) -> str:
        """Return the shell command that completes or repairs this cache."""
        return shlex.join(["thirdeye", "extract", "--dataset", self.manifest.dataset.name, "--cache", str(self.store)])

    def require_frames(self, layers: Sequence[LayerStorage], rows: Sequence[FrameRecord]) -> None:
        """Raise CacheError unless each of `layers` holds all of `rows`. Reads only markers and shard indexes."""
        for storage in layers:
            if missing_rows := storage.find_missing_frames(rows):
                layer, command = storage.layer, self.format_extract_command()
                if isinstance(layer, CueLayer) and layer.fingerprint not in self.manifest.current_fingerprints:
                    command += f" --specialist {shlex.quote(f'{layer.name}={layer.version.specialist}')}"
                raise CacheError(
                    f"{self.store} is missing {layer.label!r} for {format_count(len(missing_rows))}: "
                    f"{format_truncated_list([row.id for row in missing_rows])}. Run `{command}` to complete it."
                )
            if truncated_rows := storage.find_truncated_frames(rows):
                raise storage.make_damage_error(truncated_rows)

    def iterate_depth_maps(self, rows: Sequence[FrameRecord]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training depth, (H, W) float32 metres, and its valid mask for each of `rows`."""
        self.require_frames([self.depth], rows)
        for row in rows:
            yield self.depth.layer.decode(self.depth.read([row])[0]["value"].astype(np.float32))

    def read_ground_truth(self, name: str, row: FrameRecord) -> tuple[np.ndarray, np.ndarray]:
        """Return the ground truth `name` of `row`, float64 metres at `row.truth_size`, and its valid mask."""
        return self.depth.layer.decode(self.truths[name].read([row])[0]["value"])

    def compute_content_digest(self, rows: Sequence[FrameRecord]) -> str:
        """Return a digest of the images, intrinsics and training depth of `rows`."""
        return compute_digest(
            [
                compute_digest(row.id, row.image_digest, row.intrinsics, self.depth.layer.compute_frame_digest(row))
                for row in rows
            ]
        )

    def compute_training_digest(self) -> str:
        """Return the content digest of the training and validation frames, which a run records."""
        return self.compute_content_digest(self.list_frames("train") + self.list_frames("val"))

    def commit(self) -> None:
        """Write this snapshot as the cache's state. The caller must hold the write lock."""
        assert self.manifest.table == compute_table_name(self.rows)
        if self.store.read("zarr.json") is None:
            write_manifest(self.store, self.manifest)  # first, so that a rerun recognizes the directory as a cache
        if not self.table_stored:
            write_table(self.store, self.rows)
            self.table_stored = True
        write_manifest(self.store, self.manifest)
        for storage in self.layers:
            storage.write_metadata()
        if "log_variance" not in self.depth.arrays and self.manifest.labels:  # left by the previous labels
            self.store.delete_directory(f"{self.depth.layer.path}/log_variance")
        table_names = {key.partition("/")[0] for key in self.store.list_keys("frames")} - {"zarr.json"}
        for name in table_names - {self.manifest.table}:
            self.store.delete_directory(f"frames/{name}")

    def derive_snapshot(self, rows: list[FrameRecord] | None = None, **changes: object) -> Cache:
        """Return an uncommitted snapshot with the frame table `rows`, if given, and the manifest fields `changes`."""
        if rows is None or rows == self.rows:
            return Cache(self.store, self.manifest.model_copy(update=changes), self.rows, self.table_stored)
        manifest = self.manifest.model_copy(update=changes | self._derive_manifest_fields(rows))
        return Cache(self.store, manifest, rows, table_stored=False)

    def _derive_manifest_fields(self, rows: list[FrameRecord]) -> dict[str, object]:
        """Return the manifest fields that depend on the frame table `rows`. Sizes and layer lists only grow."""
        manifest = self.manifest
        truth_sizes = [manifest.truth_size, *(row.truth_size for row in rows if row.truths)]
        height, width = map(max, zip(*truth_sizes, strict=True))
        initial_chunk = min(height, MAX_CHUNK_SIDE), min(width, MAX_CHUNK_SIDE)
        truths = {*manifest.truths, *(name for row in rows if all(row.truth_size) for name in row.truths)}
        extras = {*manifest.extras, *(name for row in rows for name in row.extras)}
        return {
            "table": compute_table_name(rows),
            "slots": len(rows),
            "extras": tuple(sorted(extras)),
            "truths": tuple(sorted(truths)),
            "truth_size": (height, width),
            "truth_chunk": manifest.truth_chunk if all(manifest.truth_chunk) else initial_chunk,
        }
