"""Custom networks and losses, as docs/own-code.md shows them, and the logging callback."""

import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import thirdeye
from thirdeye.common import trust

MANUAL = (Path(__file__).parents[2] / "docs/own-code.md").read_text()
TRAIN = "train --cache store/scenes.zarr --recipe mine.toml"
EDGE_CASE_NETWORK = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, cues):
        super().__init__()
        self.picture = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.Dropout(), nn.Conv2d(16, 1, 1))
        self.tied, self.unused = self.picture, nn.Linear(16, 16)
        self.half_buffer = nn.Buffer(torch.ones(2, dtype=torch.bfloat16))

    def forward(self, batch):
        return self.picture(batch["image"])
"""


@pytest.fixture
def reset_process_state(monkeypatch):
    """Return a function that resets imports, sys.path and the in-memory trust store, as in a new process."""
    path = list(sys.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # bytecode would hide an edit made within the same second

    def reset_state():
        sys.modules.pop("mine", None)
        sys.modules.pop("berhu", None)
        monkeypatch.setattr(sys, "path", list(path))
        trust._open_trust_store.cache_clear()

    reset_state()
    yield reset_state
    reset_state()


@pytest.fixture(autouse=True)
def documented_files(template, reset_process_state):
    shutil.copytree(template / "photos.zarr", "store/scenes.zarr")
    for name, content in re.findall(r"In `(\w+\.\w+)`[^`]*?```\w+\n(.*?)```", MANUAL, re.DOTALL):
        Path(name).write_text(content)


def test_documented_commands_train_and_predict(cli, template):
    cli("extract --dataset folder --cache store/scenes.zarr --preset none --root", template / "photos")  # to export
    for command in re.findall(r"^thirdeye (.*)", MANUAL.partition("## A dataset")[0], re.MULTILINE):
        cli(command, "--steps 40" * ("berhu" in command))
    for run in "runs/mine", "runs/berhu":
        result = cli.json("eval --baseline --run", run)
        assert result["abs_rel"] < 0.8 * result["baseline"]["abs_rel"]
    assert "own.layers.0.weight" in load_file("runs/mine/best.safetensors")
    assert Path("mine.onnx").exists()
    cli("predict --run runs/mine --out depth", template / "photos/test/images")
    frame = thirdeye.CueDataset("store/scenes.zarr", "test")[0]
    assert np.abs(thirdeye.load("runs/mine")(frame["image"]) / frame["depth"][0].numpy() - 1).mean() < 0.2


def test_documented_python_example_trains(cli, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    exec(re.search(r"## In Python\s+```python\n(.*?)```", MANUAL, re.DOTALL)[1], namespace := {})
    assert float(capsys.readouterr().out) < 0.8 * cli.json("eval --baseline")["baseline"]["abs_rel"]
    assert "loss/berhu.berhu" in EventAccumulator(f"{namespace['run']}/tensorboard").Reload().Tags()["scalars"]


def test_lambda_loss_is_rejected():
    with pytest.raises(thirdeye.ConfigurationError, match="top level of a module"):
        thirdeye.LossSettings(own={lambda log_depth, batch: 0: 1})


def test_network_with_dropout_and_tied_weights_resumes_exactly():
    def interrupt_at_step_30(name, value, step):
        if step == 30:
            raise KeyboardInterrupt

    Path("mine.py").write_text(EDGE_CASE_NETWORK)
    logged_values, arguments = defaultdict(list), {"cache": "store/scenes.zarr", "recipe": "mine.toml", "steps": 35}
    thirdeye.train(
        **arguments, run="uninterrupted", callback=lambda name, value, step: logged_values[name].append((step, value))
    )
    with pytest.raises(KeyboardInterrupt):
        thirdeye.train(**arguments, run="interrupted", callback=interrupt_at_step_30)
    steps = []
    thirdeye.train(**arguments, run="interrupted", callback=lambda name, value, step: steps.append(step))
    assert min(steps) == 30
    torch.testing.assert_close(
        *(load_file(f"{run}/last.safetensors") for run in ("interrupted", "uninterrupted")), atol=0, rtol=0
    )

    events = EventAccumulator("uninterrupted/tensorboard").Reload()
    assert logged_values.keys() == set(events.Tags()["scalars"]) > {"loss/total", "learning_rate", "val/abs_rel"}
    for name, values in logged_values.items():
        np.testing.assert_allclose([(event.step, event.value) for event in events.Scalars(name)], values, rtol=1e-6)


def test_edited_source_starts_a_new_run_and_the_snapshot_is_kept(cli, reset_process_state):
    cli(TRAIN, "--steps 2")
    expected_abs_rel = cli.json("eval")["abs_rel"]
    Path("mine.py").write_text(Path("mine.py").read_text().replace("GELU", "Tanh"))
    reset_process_state()
    assert cli.json(TRAIN, "--steps 2")["run"] == "runs/scenes-2"
    assert "other code" in cli.fails(TRAIN, "--steps 2 --run runs/scenes")
    assert (
        cli.json("eval --run runs/scenes")["abs_rel"]
        == expected_abs_rel
        != cli.json("eval --run runs/scenes-2")["abs_rel"]
    )
    Path("runs/scenes/code/mine.py").write_text("open('ran', 'w')")
    assert "mine:Net has changed" in cli.fails("eval --run runs/scenes")
    assert not Path("ran").exists()


def test_untrusted_network_is_reported_and_not_executed(cli, reset_process_state, monkeypatch, tmp_path):
    Path("mine.py").write_text(Path("mine.py").read_text() + "open('ran', 'w').close()\n")
    cli(TRAIN, "--steps 2")
    expected_abs_rel = cli.json("eval")["abs_rel"]
    Path("mine.py").unlink()
    Path("ran").unlink()
    reset_process_state()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another"))
    commands = "eval", "export --run runs/scenes --out a.onnx", "train --cache store/scenes.zarr --init runs/scenes"
    for command in commands:
        assert "mine:Net, which is not found. Install it, or review runs/scenes/code/mine.py" in cli.fails(command)
    Path("mine.py").write_bytes(Path("runs/scenes/code/mine.py").read_bytes().replace(b"\n", b"\r\n"))
    for command in commands:
        assert "specialists trust mine:Net" in cli.fails(command)
    assert not Path("ran").exists()
    cli("specialists trust mine:Net")
    assert cli.json("eval")["abs_rel"] == expected_abs_rel
    cli(commands[2], "--recipe finetune --steps 2")


@pytest.mark.parametrize(
    ("filename", "old", "new", "message"),
    [
        ("mine.py", "batch[name]", "batch['depth']", r"mine:Net failed with KeyError: 'depth' \(.*mine.py, line 17\)"),
        ("mine.py", "maps, 1))", "maps, 1))[:, 0]", r"returned shape \(1, 8, 12\)"),
        ("mine.py", "self, cues", "self", "mine:Net failed with TypeError"),
        ("mine.py", "import torch\n", "import absent\n", "Cannot import mine:Net: No module named 'absent'"),
        ("mine.toml", "mine:Net", "berhu:berhu", "is not a network"),
        ("mine.toml", "mine:Net", "mine.py:Net", "such as mine:Net"),
        ("mine.toml", "[model]", "loss.own = {'operator:is_' = 1}\n[model]", "operator:is_ must return a tensor"),
    ],
)
def test_faulty_code_is_reported_and_leaves_the_directory_reusable(
    cli, reset_process_state, filename, old, new, message
):
    original_text = Path(filename).read_text()
    Path(filename).write_text(original_text.replace(old, new))
    assert re.search(message, cli.fails(TRAIN, "--steps 1 --run mine"))
    Path(filename).write_text(original_text)
    reset_process_state()
    cli(TRAIN, "--steps 1 --run mine")
