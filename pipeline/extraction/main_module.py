"""Support for starting workers from a script that has no `if __name__ == "__main__"` guard."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import cloudpickle
from distributed import Client, Worker, WorkerPlugin

from ...common.errors import PluginError, translate_errors


@contextmanager
def suppress_main_reimport() -> Iterator[None]:
    """Stop `multiprocessing` from running the main module in child processes. It skips a spec named "__main__"."""
    main_module = sys.modules["__main__"]
    original_spec, main_module.__spec__ = main_module.__spec__, ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main_module.__spec__ = original_spec


class _MainModulePlugin(WorkerPlugin):
    """Adds `attributes` to the main module of every worker, including those that restart."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.pickled_attributes = cloudpickle.dumps(attributes)

    def setup(self, worker: Worker) -> None:
        vars(sys.modules["__main__"]).update(cloudpickle.loads(self.pickled_attributes))


def send_specialists(client: Client, specialist_names: Iterable[str]) -> None:
    """Send the classes that the main module defines to the workers, which cannot import them.

    Args:
        client: The cluster's client.
        specialist_names: The specialists of the extraction. Only those named "__main__:Class" are sent.

    Raises:
        PluginError: A class cannot be pickled.
    """
    class_names = {
        name.removeprefix("__main__:").partition(".")[0] for name in specialist_names if name.startswith("__main__:")
    }
    if not class_names:
        return
    main_globals = vars(sys.modules["__main__"])
    # `__file__` is included because the file's hash is part of the specialist's identity.
    attributes = {name: main_globals.get(name) for name in ("__file__", *class_names)}
    failure = f"Cannot send {', '.join(class_names)} to the workers"
    with translate_errors(failure, "Move it into a module.", Exception, error_type=PluginError):
        client.register_plugin(_MainModulePlugin(attributes))
