"""The frame table. Slots are permanent, so a change to the dataset never moves another frame's data."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from ...common.errors import CacheError, summarize_exception
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box, Intrinsics, Size
from ...common.hashing import compute_digest
from ..datasets.base import Split
from .store import Store

# missing: no longer on disk, but still in its split. dropped: no longer selected. skipped: unreadable, under
# `skip_bad`. A dropped or skipped frame keeps its slot and data, and belongs to no split whatever `split` says.
FrameStatus = Literal["present", "missing", "unreadable", "dropped", "skipped"]


_parse_calibration = lru_cache(maxsize=1024)(Calibration.model_validate_json)


class FrameRecord(NamedTuple):
    """One row of the frame table. The field names and their order are stored; docs/cache-format.md describes them."""

    slot: int
    id: str
    split: Split
    status: FrameStatus
    sequence: str
    position: int
    image_digest: str
    source_digest: str  # of image, ground truth and calibration together; empty until they have been hashed
    source_size: Size  # (0, 0) while the frame's files cannot be read
    box: Box  # the region of the source image that was resized to the cache's size
    intrinsics: Intrinsics  # at the cache's size
    calibrated: bool
    truth_size: Size
    contested: bool  # whether a test frame is also listed for training
    truths: dict[str, str]  # name -> digest
    extras: dict[str, str]  # name -> digest
    calibration: str = ""  # the user's calibration as JSON, at `source_size`

    @property
    def distorted_calibration(self) -> Calibration | None:
        """The calibration if it has distortion, else None. The cached image and training depth are undistorted."""
        calibration = _parse_calibration(self.calibration) if self.calibration else None
        return calibration if calibration and calibration.distorted else None

    @property
    def is_hashed(self) -> bool:
        """Whether the frame's files have been hashed. If not, its digests are placeholders that match no file."""
        return bool(self.source_digest)

    @property
    def is_active(self) -> bool:
        """Whether the frame belongs to its split."""
        return self.status not in ("dropped", "skipped")


_COLUMN_DIMENSIONS = {
    "source_size": "height_width",
    "truth_size": "height_width",
    "box": "top_left_height_width",
    "intrinsics": "fx_fy_cx_cy",
}
_DIGEST_PREFIXES = {"truths": "truth_digest_", "extras": "extra_digest_"}  # these fields have one column per name


def build_columns(rows: list[FrameRecord]) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """Return the dimension names and the array of each column of `rows`, by column name."""
    values = {name: [getattr(row, name) for row in rows] for name in FrameRecord._fields}
    for field, prefix in _DIGEST_PREFIXES.items():
        row_digests = values.pop(field)
        for name in sorted(set().union(*row_digests)):
            values[prefix + name] = [digests.get(name, "") for digests in row_digests]
    arrays: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
    for name, column in values.items():
        dtype = np.dtypes.StringDType() if isinstance(column[0], str) else None
        dimensions = ("frame", _COLUMN_DIMENSIONS[name]) if name in _COLUMN_DIMENSIONS else ("frame",)
        arrays[name] = dimensions, np.array(column, dtype)
    return arrays


def compute_table_name(rows: list[FrameRecord]) -> str:
    """Return the content digest of `rows`, which names their table in the store."""
    # An empty calibration is omitted, so that the digest equals that of format 1, which has no such column.
    return compute_digest([compute_digest(row if row.calibration else row[:-1]) for row in rows])


def write_table(store: Store, rows: list[FrameRecord]) -> None:
    """Write `rows` to `store` under their content digest, so that a table in use is never overwritten."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    # zarr-python encodes the table in memory, since tensorstore does not support string arrays.
    files: dict[str, Any] = {}
    group = zarr.create_group(zarr.storage.MemoryStore(files))
    codecs = [ZstdCodec(), Crc32cCodec()]
    for name, (dimensions, values) in build_columns(rows).items():
        group.create_array(name, data=values, chunks=values.shape, dimension_names=dimensions, compressors=codecs)
    store.write_group("frames")
    table_path = f"frames/{compute_table_name(rows)}"
    store.write_many({f"{table_path}/{key}": value.to_bytes() for key, value in files.items()})


class DamagedTableError(CacheError):
    """The frame table is missing or corrupt."""


def _convert_to_list(column: np.ndarray) -> list[Any]:
    """Convert `column` to a list in which consecutive equal values share one object, which saves time and memory."""
    differs = column[1:] != column[:-1]
    starts = np.flatnonzero(np.append(True, differs.any(1) if column.ndim > 1 else differs))
    values = column[starts].tolist()
    runs = zip(map(tuple, values) if column.ndim > 1 else values, np.diff(starts, append=len(column)), strict=True)
    return [value for value, length in runs for _ in range(length)]


def _build_rows(columns: dict[str, list[Any]]) -> list[FrameRecord]:
    """Return the rows that `columns` hold. This inverts `build_columns`."""
    slots = columns["slot"]
    values: dict[str, list[Any]] = {"calibration": [""] * len(slots)} | columns  # format 1 has no calibration column
    no_digests: dict[str, str] = {}  # shared between rows, to save memory
    for field, prefix in _DIGEST_PREFIXES.items():
        digest_columns = {key.removeprefix(prefix): column for key, column in columns.items() if key.startswith(prefix)}
        values[field] = [
            {name: column[slot] for name, column in digest_columns.items() if column[slot]} or no_digests
            for slot in slots
        ]
    return [FrameRecord(*fields) for fields in zip(*(values[field] for field in FrameRecord._fields), strict=True)]


def read_table(store: Store, name: str) -> list[FrameRecord]:
    """Return the rows of the table `name` in `store`, in slot order.

    Raises:
        DamagedTableError: The table is missing, cannot be decoded, or does not match its digest.
    """
    import zarr
    from zarr.buffer.cpu import Buffer

    keys = store.list_keys(f"frames/{name}")
    contents = store.read_many(f"frames/{name}/{key}" for key in keys)
    files: dict[str, Any] = {
        key: Buffer.from_bytes(content or b"") for key, content in zip(keys, contents, strict=True)
    }
    try:
        group = zarr.open_group(zarr.storage.MemoryStore(files), mode="r")
        rows = _build_rows({key: _convert_to_list(np.asarray(array[...])) for key, array in group.arrays()})
        if compute_table_name(rows) != name:
            raise ValueError("it does not match its digest")
    except Exception as error:  # zarr and its codecs have no common exception type for corrupt data
        raise DamagedTableError(
            f"The frame table {store}/frames/{name} is missing or damaged ({summarize_exception(error)}). "
            "Run `thirdeye extract` on the cache to rebuild it."
        ) from error
    return rows
