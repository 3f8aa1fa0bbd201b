"""The `kitti` format: a zip archive for the server of KITTI's depth prediction benchmark."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np
import xxhash

from ...common.atomic_io import hash_file, open_output, require_replaceable, resolve_path, translate_write_errors
from ...common.errors import ConfigurationError, OutputError, format_count, format_truncated_list
from ...common.progress import log
from ...pipeline.calibration.kitti_benchmark import COMPLETION_DIRECTORY, VALIDATION_DIRECTORY
from .formats import encode_png
from .sources import Source

KITTI_FORMAT = "kitti"
UNITS_PER_METRE = 256


def is_kitti_depth(path: Path) -> bool:
    """Return whether `path` is a depth map of KITTI's depth prediction or depth completion benchmark."""
    directory = Path(os.path.abspath(path)).parent
    is_in_benchmark = directory.parent.name in (VALIDATION_DIRECTORY, COMPLETION_DIRECTORY)
    return is_in_benchmark and directory.name in ("groundtruth_depth", "velodyne_raw")


def _get_member_name(source: Path) -> str:
    return f"{source.stem}.png".encode(errors="replace").decode()  # member names are UTF-8


def _hash_path(source: Path) -> str:
    """The archive is uploaded, so it must not contain the path itself."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(resolve_path(source)))


def _read_provenance(member: ZipInfo) -> dict[str, str]:
    """Return the hashes in the comment of `member`. Version 0.2.0 wrote none."""
    return json.loads(member.comment or "{}")


def _is_same_source(member: ZipInfo, source: Path) -> bool:
    """Return whether `member` was predicted from `source`, which may have been either moved or edited since."""
    provenance = _read_provenance(member)
    if not provenance or provenance["path_hash"] == _hash_path(source):
        return True
    with suppress(OSError):
        return provenance["source_hash"] == hash_file(source)
    return False


class KittiSubmission:
    """Adds a 16-bit PNG per image, named after the image, to `kitti.zip`. Members for other images are kept.

    Args:
        output_directory: The directory of the archive.
        sources: All images that will be added.

    Raises:
        ConfigurationError: A source is a video, or two sources have the same stem.
        OutputError: The archive exists and ThirdEye did not write it.
    """

    def __init__(self, output_directory: Path, sources: Sequence[Source]) -> None:
        self.path = output_directory / "kitti.zip"
        if videos := [str(source.path) for source in sources if source.is_stream]:
            raise ConfigurationError(
                f"`formats='kitti'` supports only images, got {format_truncated_list(videos)}. Predict videos "
                "separately, with another format."
            )
        paths = [source.path for source in sources]
        name_counts = Counter(map(_get_member_name, paths))
        if duplicates := [str(path) for path in paths if name_counts[_get_member_name(path)] > 1]:
            raise ConfigurationError(
                f"`formats='kitti'` requires unique file stems, got {format_truncated_list(duplicates)}. Rename the "
                "images, or predict each directory into its own `out`."
            )
        self._sources_by_name = {_get_member_name(path): path for path in paths}
        require_replaceable([self.path])

    @contextmanager
    def open_archive(self, model_hash: str) -> Iterator[None]:
        """Collect the `add_depth` calls of the block, then update the archive atomically if every source was added.

        Args:
            model_hash: The identity of the model that predicts the new members.

        Raises:
            OutputError: The update would replace another image's depth, or mix the predictions of two models.
        """
        self._model_hash = model_hash
        with translate_write_errors(self.path), tempfile.TemporaryFile(dir=self.path.parent) as staging_file:
            self._list_retained_members()  # raises on a conflict before any prediction
            with ZipFile(staging_file, "w") as self._staged_archive:
                yield
                if missing_count := len(self._sources_by_name) - len(self._staged_archive.namelist()):
                    log.warning(f"{self.path} was not written, since {format_count(missing_count, 'image')} failed.")
                else:
                    self._commit_archive()

    def add_depth(self, source: Path, source_hash: str, depth: np.ndarray) -> None:
        """Add `depth`, (H, W) metres, for the image `source` with the content hash `source_hash`.

        NaN is stored as 0, which the server interpolates.
        """
        quantized = np.nan_to_num(np.rint(depth * UNITS_PER_METRE).clip(1, 65535)).astype(np.uint16)
        name = _get_member_name(source)
        with translate_write_errors(self.path):
            self._staged_archive.writestr(name, encode_png(quantized))
        provenance = {"model_hash": self._model_hash, "source_hash": source_hash, "path_hash": _hash_path(source)}
        self._staged_archive.getinfo(name).comment = json.dumps(provenance).encode()

    def _list_retained_members(self) -> list[ZipInfo]:
        """Return the existing members that are not replaced. Raise OutputError on a conflict with the new ones."""
        require_replaceable([self.path])
        if not self.path.exists():
            return []
        with ZipFile(self.path) as archive:
            members = archive.infolist()
        retained_members = []
        for member in members:
            if source := self._sources_by_name.get(member.filename):
                if not _is_same_source(member, source):
                    raise OutputError(
                        f"{self.path} already has {member.filename} from another image than {source}. Use another "
                        "`out`, or delete the archive."
                    )
            elif _read_provenance(member).get("model_hash") == self._model_hash:
                retained_members.append(member)
            else:
                raise OutputError(
                    f"{self.path} has {member.filename} from another model or ThirdEye version, and a submission must "
                    "not mix models. Include that image in the inputs, use another `out`, or delete the archive."
                )
        return retained_members

    def _commit_archive(self) -> None:
        # The existing archive is read under `open_output`'s lock, so a concurrent command's members are kept.
        with open_output(self.path) as file, ZipFile(file, "w") as merged_archive:
            if retained_members := self._list_retained_members():
                with ZipFile(self.path) as existing_archive:
                    for member in retained_members:
                        merged_archive.writestr(member, existing_archive.read(member))
            for member in self._staged_archive.infolist():
                merged_archive.writestr(member, self._staged_archive.read(member))
