import pytest

from thirdeye.cli import main
from thirdeye.commands.messages import format_keywords_as_options
from thirdeye.commands.options import Command


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `depth_scale`.", "Set --depth-scale."),
        ("`max_frames=200`", "--max-frames 200"),
        ("`skip_bad=True`", "--skip-bad"),
        ("`compact=False`", "--no-compact"),
        ("`size=(288, 384)`", "--size 288x384"),
        ("`depth_range=(0.5, 4)`", "--depth-range 0.5,4"),
        ("`root='my photos'`", "--root 'my photos'"),
        ("`camera=PATH`", "--camera PATH"),
        ("`specialists={'edges': 'hed'}`", "--specialist edges=hed"),
        ("Run `thirdeye extract`, or set `epochs`.", "Run `thirdeye extract`, or set `epochs`."),
    ],
)
def test_keywords_become_options(message, expected):
    assert format_keywords_as_options(message, main.commands["extract"]) == expected


def test_every_command_translates_errors():
    groups = [getattr(command, "commands", {name: command}) for name, command in main.commands.items()]
    assert all(isinstance(command, Command) for group in groups for command in group.values())
