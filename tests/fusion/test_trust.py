"""Opening an untrusted run or cache executes no code and reads no files outside it."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from thirdeye.common import trust
from thirdeye.pipeline.cache.cache import Cache

EXTRACT = "extract --dataset folder --root photos"
MARKER_MODULE = "import pathlib\npathlib.Path('ran').touch()\nfrom probes import Watched as X\n"


@pytest.fixture(autouse=True)
def unload_custom_module():
    yield
    sys.modules.pop("mine", None)


def edit_edges_version(cache, **changes):
    opened = Cache.open(cache)
    key = opened.manifest.cues["edges"]
    versions = opened.manifest.versions | {key: opened.manifest.versions[key].model_copy(update=changes)}
    opened.derive_snapshot(versions=versions).commit()


def test_code_named_by_a_run_or_cache_is_not_imported(cli, trained_run, cache):
    shutil.copytree(trained_run, "runs/untrusted")
    Path("runs/untrusted/hook.py").write_text(MARKER_MODULE)
    record = json.loads(Path("runs/untrusted/run.json").read_text())
    record["cues"]["edges"]["specialist"] = "runs.untrusted.hook:X"
    Path("runs/untrusted/run.json").write_text(json.dumps(record))
    edit_edges_version(cache, specialist="runs.untrusted.hook:X")
    for command in "predict photos --out o --run runs/untrusted", "export --run runs/untrusted", EXTRACT:
        assert "specialists trust runs.untrusted.hook:X" in cli.fails(command)
    assert not Path("ran").exists()


def test_trust_applies_only_to_the_named_location(cli, cache, monkeypatch):
    Path("mine.py").write_text(MARKER_MODULE)
    monkeypatch.setattr(sys, "path", path := list(sys.path))
    cli(EXTRACT, "--specialist edges=mine:X")
    cli("train --steps 1 --cache", cache)
    project = Path.cwd()

    def prepare_predict_command():
        sys.modules.pop("mine", None)
        path[:] = [entry for entry in path if not entry.startswith(str(project))]
        trust._open_trust_store.cache_clear()
        return "predict", project / "photos/test/images/35.png", "--out o --run", project / "runs/photos"

    cli(*prepare_predict_command())
    Path("untrusted").mkdir()
    monkeypatch.chdir("untrusted")
    assert "which is not found" in cli.fails(*prepare_predict_command())
    Path("mine.py").write_text(MARKER_MODULE)
    assert "specialists trust" in cli.fails(*prepare_predict_command())
    assert not Path("ran").exists()
    cli("specialists trust mine:X")
    cli(*prepare_predict_command())


def test_only_weights_that_match_their_hash_are_bundled(cli, cache):
    Path("private").mkdir()
    Path("private/key").write_text("secret")
    Path("gain").write_text("0.5")
    cli(EXTRACT, "--specialist edges=probes:Watched --weights edges=gain")
    Path("gain").write_text("0.6")
    assert "does not match the hash" in cli("train --steps 1 --run changed --cache", cache).stderr

    edit_edges_version(cache, weights=Path("private").absolute())
    assert "recorded other contents" in cli.fails(EXTRACT)
    cli("train --steps 1 --run pointed --cache", cache)
    assert not list(Path().glob("*/specialists"))
    assert "lacks the weights" in cli.fails("predict photos --out o --run pointed")


def test_cue_name_with_path_separators_is_rejected(cli, cache):
    opened = Cache.open(cache)
    opened.derive_snapshot(cues={"../../outside": opened.manifest.cues["edges"]}).commit()
    assert "is damaged" in cli.fails("train --steps 1 --cache", cache)
