"""User-facing exceptions, and helpers that format their messages."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

type ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]

_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# Native libraries (tensorstore, safetensors, HDF5, SQLite) report the condition only in the exception's text.
_DISK_FULL_MESSAGES = *map(os.strerror, _DISK_FULL_ERRNOS), "database or disk is full"


class ThirdEyeError(Exception):
    """Base class of all user-facing errors. The message names the file or parameter, the cause and the fix."""


class ConfigurationError(ThirdEyeError):
    """A parameter is invalid, is missing, or conflicts with another parameter or with stored settings."""


class DataError(ThirdEyeError):
    """An input (dataset, recording, image, depth map or calibration) is missing, corrupt or ambiguous."""


class CacheError(ThirdEyeError):
    """A cache is missing, incomplete, corrupt, locked or of an unsupported format."""


class RunError(ThirdEyeError):
    """A run is missing, corrupt, locked or incompatible with a cache, or its training failed."""


class PluginError(ThirdEyeError):
    """A specialist or custom code is untrusted, cannot be loaded, or returned invalid output."""


class OutputError(ThirdEyeError):
    """An output cannot be written, or would replace a file that ThirdEye did not write."""


class ResourceError(ThirdEyeError):
    """A device, an optional package, a download, memory or disk space is unavailable."""


class DiskFullError(ResourceError):
    """A write failed because a disk, a quota or a file size limit is exhausted. The inputs are not at fault.

    Attributes:
        path: The file or directory that was being written, or None if it is unknown.
    """

    path: str | None = None

    @classmethod
    def from_reason(cls, reason: str, path: object) -> DiskFullError:
        """Return the error for the system's message `reason` while writing `path`, which may be None."""
        error = cls(
            f"Cannot write {path or 'to disk'}: {reason}. The disk or quota is full. Make free space, or choose "
            "another disk, then run the same command again."
        )
        error.path = str(path) if path else None
        return error


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command after its state was saved.

    Attributes:
        signal: The signal number.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, followed by the number omitted."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_count(count: int, noun: str = "frame") -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_frame_ids(frame_ids: Sequence[str]) -> str:
    """Return the number of `frame_ids`, followed by the first five in parentheses."""
    return f"{format_count(len(frame_ids))} ({format_truncated_list(frame_ids)})"


def summarize_exception(error: BaseException) -> str:
    """Return `error` as one line without a final period, for use inside another message."""
    from pydantic import ValidationError  # imported lazily: --help imports this module

    if isinstance(error, ValidationError):
        messages = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        return "; ".join(message.removeprefix(": ") for message in messages)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__


def _find_disk_full_cause(error: BaseException | None) -> tuple[str, object] | None:
    """Return the system's message and the file name (or None) if `error` or one of its causes is a full disk."""
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
            return os.strerror(error.errno), error.filename2 or error.filename
        is_unclassified = not isinstance(error, ThirdEyeError) and getattr(error, "errno", None) is None
        if is_unclassified and (messages := [text for text in _DISK_FULL_MESSAGES if text in str(error)]):
            return messages[0], None
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def translate_disk_full_errors(path: object = None) -> Iterator[None]:
    """Re-raise any exception that a full disk caused as a DiskFullError. Other exceptions pass unchanged.

    Args:
        path: The file or directory being written. By default, the file that the system's error names.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFullError) and not (path and error.path is None):
            raise
        if not (cause := _find_disk_full_cause(error)):
            raise
        reason, filename = cause
        raise DiskFullError.from_reason(reason, path or filename) from error


@contextmanager
def translate_errors(
    failure: str,
    hint: str,
    catch: ExceptionTypes = (OSError, ValueError),
    *,
    error_type: type[ThirdEyeError] = DataError,
) -> Iterator[None]:
    """Re-raise library exceptions as a user-facing error of the form "failure: cause. hint".

    A full disk is raised as a DiskFullError instead, so that it is never attributed to an input.

    Args:
        failure: The operation that failed, naming its file.
        hint: A sentence that tells the user how to fix it.
        catch: The exception types to translate.
        error_type: The class of the raised error.
    """
    try:
        with translate_disk_full_errors():
            yield
    except DiskFullError:
        raise
    except catch as error:
        raise error_type(f"{failure}: {summarize_exception(error)}. {hint}".rstrip()) from error


@contextmanager
def translate_memory_errors(operation: object) -> Iterator[None]:
    """Re-raise a failed NumPy, OpenCV or PyTorch allocation as a ResourceError that names `operation`."""
    try:
        yield
    except Exception as error:
        patterns = "Insufficient memory", "bad_alloc", "can't allocate memory", "out of memory"
        is_memory_error = isinstance(error, MemoryError) or any(pattern in str(error) for pattern in patterns)
        if isinstance(error, ThirdEyeError) or not is_memory_error:
            raise
        raise ResourceError(
            f"There is not enough memory for {operation}. Free memory, or use smaller images."
        ) from error
