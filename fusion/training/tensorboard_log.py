"""TensorBoard event files."""

import io
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ...common.atomic_io import write_atomically

TENSORBOARD_DIRECTORY = "tensorboard"


class TensorBoardLog:
    """Buffers scalars for `run_directory`. It is flushed with each checkpoint, so a resumed run logs no step twice.

    torch's SummaryWriter is not used: it writes from a background thread, where a full disk causes a traceback or hang.
    """

    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / TENSORBOARD_DIRECTORY
        self.events: list[Event] = []

    def add(self, step: int, values: dict[str, float]) -> None:
        """Buffer the scalars `values`, by tag, for `step`."""
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self.events.append(Event(wall_time=time.time(), step=step, summary=summary))

    def flush(self) -> None:
        """Write the buffered events to a new file."""
        if not self.events:
            return
        content = io.BytesIO()
        writer = RecordWriter(content)
        for event in [Event(wall_time=time.time(), file_version="brain.Event:2"), *self.events]:
            writer.write(event.SerializeToString())
        write_atomically(self.directory / f"events.out.tfevents.{self.events[0].step:010d}", content.getvalue())
        self.events = []
