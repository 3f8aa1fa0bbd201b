"""The `cache` commands: `info`, `verify`, `show` and `prune`."""

import json
from dataclasses import asdict
from pathlib import Path

import click
from click import option

from ..fusion.reports import text
from .options import PATH_TYPE, SPLIT_CHOICE, Group, json_option, print_result


@click.group(cls=Group)
def cache() -> None:
    """Inspect, verify or prune a cache."""


@cache.command()
@click.argument("path")
@print_result(text.format_cache_summary)
def info(path: str) -> object:
    """Summarize the cache at PATH.

    Prints the frame count of each split, and each cue's specialist, fingerprint, completeness and size.
    """
    from ..pipeline.cache import Cache, maintenance

    return maintenance.summarize_cache(Cache.open(path))


@cache.command()
@click.argument("path")
@json_option
def verify(path: str, as_json: bool) -> None:
    """Verify all data in the cache at PATH.

    Corrupt data is marked, so that the next `thirdeye extract` recomputes it.
    """
    from ..pipeline.cache import maintenance

    result = maintenance.verify_cache(path)
    if as_json:
        click.echo(json.dumps(asdict(result)))
    if error_report := "\n".join(text.format_verification_errors(result)):
        raise click.ClickException(
            f"{path} is incomplete or corrupt.\n{error_report}\nRun `{result.repair}` to repair it."
        )
    if not as_json:
        click.echo(f"{path}: all {result.frames:,} frames are valid.")


@cache.command()
@click.argument("path")
@click.argument("ids", nargs=-1)
@option(
    "--frames", type=click.IntRange(1, 64), default=6, show_default=True, help="Number of frames, if no IDS are passed."
)
@option("--split", type=SPLIT_CHOICE, help="Sample the frames from this split only.")
@option("--out", type=PATH_TYPE, help="Output image.  [default: CACHE-sheet.png]")
def show(path: str, ids: tuple[str, ...], frames: int, split: str | None, out: Path | None) -> None:
    """Draw a contact sheet of frames and their cues.

    PATH is the cache, and IDS are the frame ids to draw.
    """
    from ..pipeline.cache.contact_sheet import write_contact_sheet

    click.echo(f"Wrote {write_contact_sheet(path, ids, frames, split, out)}")


@cache.command()
@click.argument("path")
@option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@option("--force", is_flag=True, help="Also delete the cue versions that are needed to evaluate existing runs.")
def prune(path: str, dry_run: bool, force: bool) -> None:
    """Delete unused cue versions from the cache at PATH.

    A version is unused if it is not current and no run needs it.
    """
    from ..fusion.runs.run import find_superseded_cues_in_use
    from ..pipeline.cache import Cache, maintenance

    opened_cache = Cache.open(path)
    runs_by_key = {} if force else find_superseded_cues_in_use(opened_cache)
    for key, run in runs_by_key.items():
        click.echo(f"Kept {opened_cache.versions[key].layer.path}, which {run} needs. --force deletes it.")
    freed_bytes = maintenance.prune_cache(path, runs_by_key, dry_run)
    for layer_path, byte_count in freed_bytes.items():
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {layer_path} ({text.format_megabytes(byte_count)})")
    if not freed_bytes:
        click.echo("Nothing to prune.")


COMMANDS = [cache]
