"""embreex has no wheel for Linux on ARM, so only rendering may depend on it."""

import ast
import sys
from pathlib import Path

import pytest

import thirdeye
from thirdeye.common.errors import ResourceError
from thirdeye.pipeline.datasets import scenes
from thirdeye.pipeline.rendering import build_scene

PACKAGE_DIRECTORY = Path(thirdeye.__file__).parent
TRACING_PATH = PACKAGE_DIRECTORY / "pipeline/rendering/tracing.py"


def test_only_tracing_module_references_embree():
    subpackages = ("commands", "common", "fusion", "pipeline", "specialists")
    paths = [path for subpackage in subpackages for path in PACKAGE_DIRECTORY.glob(f"{subpackage}/**/*.py")]
    assert [path for path in paths if "embreex" in path.read_text()] == [TRACING_PATH]


def test_embree_is_imported_lazily():
    statements = ast.parse(TRACING_PATH.read_text()).body
    top_level_imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not any("embreex" in ast.unparse(node) for node in top_level_imports)


def test_missing_embree_raises_resource_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex.mesh_construction", None)
    with pytest.raises(ResourceError, match="embreex"):
        build_scene("ring", 0)


def test_demo_prints_install_hint_once(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex.mesh_construction", None)
    # Bypass the LRU caches, which can hold results from other tests.
    monkeypatch.setattr(scenes, "render_frame", scenes.render_frame.__wrapped__)
    monkeypatch.setattr(scenes, "_get_scene", scenes._get_scene.__wrapped__)
    message = cli.fails("demo --preset classical")
    assert message.count("pip install embreex") == 1
    assert "--skip-bad" not in message
