"""The entry point of the `thirdeye` program, and the `demo` command."""

import atexit
import shlex
import sys
from pathlib import Path

import click
from click import option

from . import __version__
from .commands import cache, evaluate, export, extract, finetune, predict, specialists, studies, train
from .commands.garbage_collection import release_triton_defaults
from .commands.options import PATH_TYPE, Group
from .common.allocator import retain_freed_memory


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="thirdeye")
def main() -> None:
    """Estimate depth from a single image. Extract cues into a cache once, then train and evaluate from it."""
    retain_freed_memory()


@main.command()
@option(
    "--out", type=PATH_TYPE, default="demo", show_default=True, help="Output directory for the cache, run and report."
)
@option("--preset", default="fast", show_default=True, help="Specialist preset. `classical` needs no download.")
def demo(out: Path, preset: str) -> None:
    """Render scenes, extract their cues, train, evaluate and write a report."""
    from .fusion.demo import build_demo_commands

    for arguments in build_demo_commands(out, preset):
        click.secho(f"\n$ thirdeye {shlex.join(arguments)}", bold=True)
        if exit_code := main.main(arguments, "thirdeye", standalone_mode=False):
            sys.exit(exit_code)


for module in cache, evaluate, export, extract, finetune, predict, specialists, studies, train:
    for command in module.COMMANDS:
        main.add_command(command)


def run() -> None:
    """Run the `thirdeye` program."""
    atexit.register(release_triton_defaults)
    main()


if __name__ == "__main__":
    run()
