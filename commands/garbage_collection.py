"""Prevents Triton's leak report at exit, which the `gc.freeze` in `suspend_garbage_collection` would cause."""

import gc
import sys
from contextlib import suppress


def _is_nanobind_instance(value: object) -> bool:
    return type(type(value)).__name__.startswith("nb_type")


def release_triton_defaults() -> None:
    """Delete those methods of Triton's native classes whose default arguments are native objects. Call it at exit.

    Frozen classes are never collected, and nanobind prints a leak report if any native object outlives the
    interpreter. `gc.unfreeze` also prevents that, but adds a full collection of torch's objects to every exit.

    Nothing is imported or silenced. If Triton is absent or has another layout, nothing is deleted, and any report is
    printed.
    """
    modules = [module for name, module in list(sys.modules.items()) if module and name.startswith("triton._C.")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for native_class in classes:
        for name, method in list(vars(native_class).items()):
            if type(method).__name__ == "nb_method" and any(map(_is_nanobind_instance, gc.get_referents(method))):
                with suppress(AttributeError, TypeError):  # the class is immutable
                    delattr(native_class, name)
