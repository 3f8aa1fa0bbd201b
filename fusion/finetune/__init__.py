"""`thirdeye finetune`: fits a run to recordings by chaining `extract`, `eval`, and `train` or `specialists adapt`."""

from .result import FineTuned, RecordingScores
from .workflow import finetune
