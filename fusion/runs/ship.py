"""`python -m thirdeye.fusion.runs.ship RUN NAME`: package a run as a pretrained model. See docs/model-card.md."""

import sys
from pathlib import Path

from ...common.atomic_io import write_atomically
from .leakage import FRAME_HASHES_FILE
from .out_of_distribution import FEATURES_FILE
from .run import BEST_WEIGHTS_FILE, PRETRAINED_DIRECTORIES, Run


def package_run(run: Run, target: Run) -> None:
    """Copy the record, best weights, frame hashes and features of `run` to `target`.

    Local paths are reduced to names, and matrices to float16. The specialists' heads are already in the package.
    """
    record = run.read_record()
    first_source, *other_sources = (
        source.model_copy(update={"cache": Path(source.cache).name, "relative_cache": ""}) for source in record.sources
    )
    changes = {"others": tuple(other_sources), "init": record.init and Path(record.init).name}
    target.directory.mkdir(exist_ok=True)
    target.write_record(first_source.model_copy(update=changes))  # type: ignore[arg-type]
    weights, metadata = run.load_tensors(BEST_WEIGHTS_FILE)
    target.save_tensors(
        BEST_WEIGHTS_FILE, {key: value.half() if value.dim() > 1 else value for key, value in weights.items()}, metadata
    )
    for name in FRAME_HASHES_FILE, FEATURES_FILE:
        write_atomically(target.directory / name, (run.directory / name).read_bytes())


if __name__ == "__main__":
    package_run(Run(sys.argv[1]), Run(PRETRAINED_DIRECTORIES[sys.argv[2]]))
