"""The directory of frames unpacked from a bag or a video, which is replaced only when an extraction succeeds.

New frames are written to `.NAME.frames.staging/KEY`, beside `NAME.frames`, and extraction reads them there.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...common.atomic_io import read_generated_file, translate_write_errors, write_output
from ...common.errors import ExceptionTypes, OutputError, ThirdEyeError, format_truncated_list
from ...common.file_locks import open_exclusive

INDEX_NAME = "unpacked.json"

# The content of INDEX_NAME. "files" lists the relative paths. Without it, each name in "frames" has an image and depth.
type FrameIndex = dict[str, Any]


def get_frame_paths(name: str) -> tuple[str, str]:
    """Return the relative paths of the image and the depth map of the frame `name`."""
    return f"rgb/{name}.png", f"depth/{name}.tif"


def _get_staging_directory(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.staging")


def _acquire_lock(directory: Path) -> AbstractContextManager[object]:
    return open_exclusive(directory.with_name(f".{directory.name}.lock"))


def _read_index(directory: Path) -> FrameIndex | None:
    content = read_generated_file(directory / INDEX_NAME)
    return json.loads(content) if content else None


def _list_indexed_files(directory: Path, index: FrameIndex) -> set[Path]:
    paths = index.get("files") or [path for name in index["frames"] for path in get_frame_paths(name)]
    return {directory / path for path in (*paths, INDEX_NAME)}


def _require_no_foreign_files(directory: Path) -> None:
    """Raise OutputError if replacing `directory` would delete a visible file that ThirdEye did not write."""
    paths = set(directory.rglob("[!.]*")) if directory.is_dir() else set(filter(os.path.lexists, [directory]))
    if index := _read_index(directory):
        paths -= _list_indexed_files(directory, index)
    if foreign_files := sorted(str(path) for path in paths if not path.is_dir()):
        raise OutputError(
            f"The unpacked frames would replace {directory}, but ThirdEye did not write "
            f"{format_truncated_list(foreign_files, 3)}. Move those files, or use another `cache`."
        )


def find_or_stage_frames(
    directory: Path, key: str, unpack: Callable[[Path, Path], FrameIndex]
) -> tuple[Path, FrameIndex]:
    """Return the frames identified by `key`, unpacking them if necessary. `directory` is never modified.

    Args:
        directory: The committed frame directory, which need not exist.
        key: A digest of everything that determines the frames.
        unpack: Writes the frames to its first argument, and returns their index. Its second argument is a directory
            for temporary files.

    Returns:
        The directory that contains the frames (`directory` or a staged one), and their index.

    Raises:
        OutputError: `directory` contains foreign files, or its parent is not writable.
        DiskFullError: The disk is full.
    """
    staging_directory = _get_staging_directory(directory)
    staged_directory, partial_directory = staging_directory / key, staging_directory / "partial"
    with translate_write_errors(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(directory):
            shutil.rmtree(partial_directory, ignore_errors=True)  # left by a killed process
            try:
                for candidate in directory, staged_directory:
                    index = _read_index(candidate)
                    if index and index["key"] == key and all(map(Path.is_file, _list_indexed_files(candidate, index))):
                        return candidate, index
                _require_no_foreign_files(directory)
                output_directory = partial_directory / "frames"
                output_directory.mkdir(parents=True)
                index = unpack(output_directory, partial_directory) | {"key": key}
                write_output(output_directory / INDEX_NAME, json.dumps(index).encode())
                shutil.rmtree(staged_directory, ignore_errors=True)
                return output_directory.rename(staged_directory), index
            finally:
                shutil.rmtree(partial_directory, ignore_errors=True)
                with suppress(OSError):  # not empty
                    staging_directory.rmdir()


@contextmanager
def commit_frames_on_success(directory: Path, source_directory: Path) -> Iterator[None]:
    """Replace `directory` by the staged frames if the block succeeds. Hold the cache's write lock throughout.

    A ThirdEyeError discards the staged frames. An interruption keeps them, so that the next command resumes.

    Args:
        directory: The committed frame directory.
        source_directory: The root that the block reads. If `find_or_stage_frames` did not return it, nothing is done.
    """
    staging_directory = _get_staging_directory(directory)
    is_staged = source_directory.parent == staging_directory
    try:
        yield
    except ThirdEyeError:
        if is_staged:
            with suppress(OSError), _acquire_lock(directory):
                shutil.rmtree(source_directory)
                staging_directory.rmdir()
        raise
    if is_staged or (source_directory == directory and staging_directory.exists()):
        with translate_write_errors(directory), _acquire_lock(directory):
            if is_staged:
                _require_no_foreign_files(directory)
                shutil.rmtree(staging_directory / "previous", ignore_errors=True)
                with suppress(FileNotFoundError):
                    directory.rename(staging_directory / "previous")
                source_directory.rename(directory)
            shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def discard_staged_frames_on_error(directory: Path, *, keep_on: ExceptionTypes = ()) -> Iterator[None]:
    """If the block raises ThirdEyeError, remove the frames that it staged and the directories that it created for them.

    Args:
        directory: The committed frame directory, as a resolved path.
        keep_on: The exception types that leave the staged frames in place.
    """
    staging_directory = _get_staging_directory(directory)
    existing_paths = set(staging_directory.glob("*"))
    new_directories = [path for path in (staging_directory, *staging_directory.parents) if not os.path.lexists(path)]
    try:
        yield
    except ThirdEyeError as error:
        if not isinstance(error, keep_on):
            for path in set(staging_directory.glob("*")) - existing_paths:
                shutil.rmtree(path, ignore_errors=True)
            for new_directory in new_directories:
                with suppress(OSError):  # absent, or not empty
                    new_directory.rmdir()
        raise
