"""Selecting specialists by name: entry points, local modules, ONNX descriptions and presets."""

import os
import re
import sys
from pathlib import Path

import onnx
import pytest
import torch

import thirdeye
from thirdeye.common.errors import PluginError
from thirdeye.specialists import registry

MANUAL = (Path(__file__).parents[2] / "docs/specialists.md").read_text()
EXTRACT = "extract --dataset folder --root photos"


def read_documented_example(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def test_documented_entry_point_extracts_trains_and_evaluates(cli, spawn_process, cache, monkeypatch, tmp_path):
    Path("plugin").mkdir()
    Path("plugin/haze.py").write_text(read_documented_example("python"))
    Path("plugin/pyproject.toml").write_text(read_documented_example("toml"))
    install = spawn_process("python", "-m pip install --no-deps --no-index --no-build-isolation --target site ./plugin")
    assert install.wait() == 0, install.communicate()
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "haze=dark-channel" in cli("specialists list").stdout
    assert cli.json(EXTRACT, "--specialist haze=dark-channel")["computed"]["haze"] == 40
    assert thirdeye.CueDataset(cache)[0]["haze"].shape == (1, 8, 12)
    cli("train --steps 2 --cache", cache)
    assert "haze" in cli.json("eval")["fingerprints"]


def test_editing_local_module_recomputes_its_cue(cli, fork_process, cache):
    command = f"{EXTRACT} --specialist haze=mine:DarkChannel --json"
    for edit in "print('hello')", "# edited":
        Path("mine.py").write_text(read_documented_example("python") + edit)
        stdout, stderr = fork_process("thirdeye", command).communicate()
        assert stdout.startswith("{") and '"haze": 40' in stdout, stderr


def test_built_in_specialist_does_not_add_working_directory_to_path():
    registry.build_specialist("edges", "classical")
    assert os.getcwd() not in sys.path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("absent_module:Edges", "Cannot import absent_module:Edges"),
        ("broken_module.py:Edges", "package.module:name"),
        ("broken_module:Edges", r"ValueError: invalid gain \(.*broken_module.py, line 2\)"),
    ],
)
def test_failed_import_raises_plugin_error(name, expected):
    Path("broken_module.py").write_text("\nraise ValueError('invalid gain')")
    with pytest.raises(PluginError, match=expected):
        registry.build_specialist("edges", name)


def test_error_in_library_is_located_in_calling_specialist():
    Path("calling_module.py").write_text(
        "import json, thirdeye\nclass Edges(thirdeye.Specialist):\n    def __init__(self, weights): json.loads('')"
    )
    with pytest.raises(PluginError, match=r"edges=calling_module:Edges.*calling_module.py, line 3"):
        registry.build_specialist("edges", "calling_module:Edges")


def test_onnx_description_extracts_its_cue_once(cli, cache):
    def make_image_info(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 3, None, None])

    nodes = [onnx.helper.make_node("Neg", ["x"], ["y"])]
    graph = onnx.helper.make_graph(nodes, "negative", [make_image_info("x")], [make_image_info("y")])
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)]), "n.onnx")
    Path("n.toml").write_text(
        'model = "n.onnx"\ncue = { name = "negative", channels = 3, low = -1, high = 0 }\noutput = { value = "y" }'
    )
    cli(EXTRACT, "--specialist negative=n.toml")
    sample = thirdeye.CueDataset(cache)[3]
    torch.testing.assert_close(sample["negative"], -sample["image"], atol=1 / 254, rtol=0)
    assert not any(cli.json(EXTRACT)["computed"].values())


@pytest.mark.slow
def test_paper_preset_records_whether_variance_is_fitted(
    cli, hub_files, hed_states, sdps_directory, get_horizonnet_shapes, make_state_dict
):
    extract = "extract --dataset scenes --kinds room --size 32x32 --limit 3"
    assert "--preset classical" in cli.fails(extract, "--preset paper")
    torch.save(hed_states["controlnet"], "hed.pth")
    state = make_state_dict(get_horizonnet_shapes("resnet18", False))
    torch.save({"args": {}, "kwargs": {"backbone": "resnet18", "use_rnn": False}, "state_dict": state}, "room.pth")
    paper_options = (
        f"--preset paper --weights edges=hed.pth --weights normals={sdps_directory} --weights layout=room.pth"
    )

    def read_variance_methods():
        return {
            cue["name"]: cue["variance"] for cue in cli.json("cache info store/scenes.zarr")["cues"] if cue["current"]
        }

    assert cli.json(extract, paper_options)["computed"] == {"edges": 3, "layout": 3, "normals": 3}
    assert not any("fitted" in variance for variance in read_variance_methods().values())
    cli("extract --dataset scenes --kinds room --scenes 1 --size 96x96 --preset classical --cache labels.zarr")
    options = cli("specialists fit --cache labels.zarr --limit 2", paper_options).stdout.splitlines()[-1]
    assert cli.json(extract, options)["computed"] == {"edges": 3, "layout": 3, "normals": 3}
    assert all("fitted" in variance for variance in read_variance_methods().values())
