"""Exit after `gc.freeze`, with the installed Triton, with another version, and with none."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from thirdeye.commands.garbage_collection import release_triton_defaults

SCRIPT = """
import gc, sys
from thirdeye.cli import run
{setup}
gc.freeze()
run()
"""


@pytest.mark.parametrize(
    "setup", ["import triton", "sys.modules['triton'] = sys.modules['triton._C.libtriton'] = None"]
)
def test_exit_prints_no_leak_report(spawn_process, setup):
    if setup == "import triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    Path("script.py").write_text(SCRIPT.format(setup=setup))
    process = spawn_process("python", "script.py --version")
    assert process.communicate()[1] == "" and process.returncode == 0


def test_only_mutable_methods_with_native_defaults_are_deleted(monkeypatch):
    class ImmutableType(type):
        def __delattr__(cls, name):
            raise TypeError(f"cannot delete {name!r} of an immutable type")

    native_default = type("nb_type", (type,), {})("Native", (), {})()
    method_type = type("nb_method", (tuple,), {})  # the referents of a tuple are its items
    methods = {"with_native_default": method_type([native_default]), "with_python_default": method_type([1])}
    module = SimpleNamespace(Mutable=type("Mutable", (), methods), Immutable=ImmutableType("Immutable", (), methods))
    monkeypatch.setattr("thirdeye.commands.garbage_collection.sys", SimpleNamespace(modules={"triton._C.ir": module}))
    release_triton_defaults()
    assert methods.keys() & vars(module.Mutable).keys() == {"with_python_default"}
    assert methods.keys() <= vars(module.Immutable).keys()
