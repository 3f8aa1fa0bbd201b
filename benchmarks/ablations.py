"""Reproduce an ablation table of docs/studies.md at small size, from the dataset's files. Rerun it to resume.

python benchmarks/ablations.py kitti|nyu ROOT [--arm NAME]... [--seeds N] [--steps N] [--split val]
"""

from pathlib import Path

import click

import thirdeye
from thirdeye.fusion.reports.tables import format_ablation

EPOCHS = 1
SIZES = {"kitti": (64, 224), "nyu": (112, 144)}
ABLATION_ARGUMENTS = {
    "kitti": {
        "arms": [f"no-{name}" for name in ("edges", "normals", "layout", "context", "gating", "memory")],
        "seeds": 2,
        "protocol": "kitti-lidar",
    },
    "nyu": {},
}


@click.command()
@click.argument("dataset", type=click.Choice(list(SIZES)))
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--arm", "arms", multiple=True, help="Arm to run, instead of the table's. Repeatable.")
@click.option("--seeds", type=int, help="Runs per arm, instead of the table's.")
@click.option("--steps", type=int, help="Steps per run, instead of one epoch.")
@click.option("--split", help="Split to score.  [default: test]")
def main(dataset, root, **overrides):
    """Extract DATASET from ROOT, and run its ablation. KITTI uses ROOT's train.txt, val.txt and test.txt, if any."""
    split_paths = [root / f"{split}.txt" for split in ("train", "val", "test")] if dataset == "kitti" else []
    extracted = thirdeye.extract(
        dataset,
        root,
        f"store/{dataset}-small.zarr",
        preset="fast",
        size=SIZES[dataset],
        mirror=False,
        split_files=[path for path in split_paths if path.exists()],
    )
    arguments = ABLATION_ARGUMENTS[dataset] | {key: value for key, value in overrides.items() if value}
    click.echo("\n".join(format_ablation(thirdeye.ablate(extracted.cache, epochs=EPOCHS, **arguments))))


if __name__ == "__main__":
    main()
