"""Custom specialists, networks and losses, named as `package.module:name`: import, error reporting and hashing.

Importing runs the module, so check a name that was read from a run or cache with `trust.require_trusted_code` first.
"""

import hashlib
import inspect
import os
import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import BeforeValidator

from .errors import PluginError, summarize_exception

MAIN_MODULE = "__main__"  # the module of a script or notebook, which no other program can import


def get_code_name(code: Any) -> str:
    """Return the `package.module:name` of a class or function, without importing anything new.

    Args:
        code: A top-level class or function, or a name, which is validated and returned.

    Returns:
        The name.

    Raises:
        ValueError: `code` cannot be imported by name, or the name is malformed.
    """
    if not isinstance(code, str):
        name = f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '')}"
        with suppress(AttributeError, ImportError, ValueError):
            if resolve_name(name) is code:
                return name
        raise ValueError(f"expected a class or function defined at the top level of a module, got {code!r}")
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", code) or code.partition(":")[0].endswith(".py"):
        raise ValueError(f"expected package.module:name, such as mine:Net for the class Net in mine.py, got {code!r}")
    return code


CodeName = Annotated[str, BeforeValidator(get_code_name)]


def is_defined_in_main(name: str) -> bool:
    """Return whether `name` refers to an object of the running script or notebook."""
    return name.startswith(f"{MAIN_MODULE}:")


def import_code(name: str, *, search_working_directory: bool = True) -> Any:
    """Import a class or function by name.

    Args:
        name: The object's `package.module:name`.
        search_working_directory: Whether to add the working directory to `sys.path`. Disable it for installed code.

    Returns:
        The object.

    Raises:
        PluginError: The object does not exist, or its module raised an exception.
    """
    if search_working_directory and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a local file cannot shadow an installed package
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise PluginError(
            f"Cannot import {name}: {summarize_exception(error)}. Install it and its dependencies, or run from its "
            "directory."
        ) from error
    except Exception as error:
        raise wrap_plugin_error(name, error) from error


def wrap_plugin_error(name: str, error: Exception, label: str | None = None) -> Exception:
    """Convert an exception from custom code to a one-line PluginError with its source location.

    Args:
        name: The code's `package.module:name`. The location is the innermost frame in that package, if there is one.
        error: The exception. A memory error is returned unchanged, so that callers can retry or report it.
        label: The subject of the message. Defaults to `name`.

    Returns:
        The exception to raise.
    """
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return error
    package = re.split(r"[.:]", name)[0]
    frames = list(traceback.walk_tb(error.__traceback__))
    package_frames = [
        (frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    frame, line = (package_frames or frames)[-1]
    return PluginError(
        f"{label or name} failed with {type(error).__name__}: {summarize_exception(error)} "
        f"({frame.f_code.co_filename}, line {line}). Correct it."
    )


def read_source(code: Any) -> bytes:
    """Return the file that defines the class or function `code`, or b"" if there is none.

    For an object of `__main__`, only its own functions are returned, since a script contains much unrelated code.
    """
    with suppress(OSError, TypeError):
        if getattr(code, "__module__", "") != MAIN_MODULE:
            definition = inspect.unwrap(getattr(code, "func", code))
            return Path(inspect.getsourcefile(definition) or "").read_bytes()
        functions = filter(inspect.isfunction, vars(code).values()) if inspect.isclass(code) else [code]
        return "".join(map(inspect.getsource, functions)).encode()
    return b""


def hash_source(content: bytes) -> str:
    """Return the SHA-256 of `content` with CRLF normalized to LF, since git converts line endings on Windows."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
