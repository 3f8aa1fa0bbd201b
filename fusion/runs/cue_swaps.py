"""Decide whether weights trained on one version of a cue apply to another version."""

from collections.abc import Mapping
from typing import NamedTuple

from ...pipeline.cache import CueVersion
from ...specialists.dinov2.specialist import CONTEXT_CUES
from ...specialists.wrappers.onnx import is_onnx_description

# A cue with more channels holds learned features, unless it declares class probabilities. Each model has its own
# basis for features, so equal declarations do not imply equal channels.
MAX_PHYSICAL_CHANNELS = 4


class CueSwap(NamedTuple):
    """A cue whose version differs from the one that a run trained on."""

    trained: CueVersion
    current: CueVersion

    def describe(self) -> str:
        """Return the two specialists, as in "edges=classical in place of edges=dinov2-b"."""
        trained, current = (f"{version.cue.name}={version.specialist}" for version in self)
        return f"{current} in place of {'another version of it' if trained == current else trained}"

    def find_incompatibility(self) -> str | None:
        """Return why the channels of the two versions differ in meaning, or None if they do not."""
        trained, current = self.trained.cue, self.current.cue
        fields = ["channels", "stride", "prior", "low", "high", "mirror_negates"]
        fields += ["description"] if trained.description and current.description else []
        for field in fields:
            if (actual := getattr(current, field)) != (expected := getattr(trained, field)):
                return f"it declares {field}={actual!r}, and the run trained on {field}={expected!r}"
        is_class_probability = (current.low, current.high) == (0, 1) and bool(current.description)
        is_feature_map = current.name in CONTEXT_CUES or (
            current.channels > MAX_PHYSICAL_CHANNELS and not is_class_probability
        )
        if is_feature_map and not (_has_same_specialist(*self) and self.trained.identity == self.current.identity):
            return "its channels are features of another backbone or projection"
        return None


def _has_same_specialist(first: CueVersion, second: CueVersion) -> bool:
    # The name of an ONNX specialist is the path of its description, which changes when a run bundles it.
    return first.specialist == second.specialist or all(
        is_onnx_description(version.specialist) for version in (first, second)
    )


def find_cue_swaps(trained: Mapping[str, CueVersion], current: Mapping[str, CueVersion]) -> dict[str, CueSwap]:
    """Return, by name, each cue in both `trained` and `current` whose two versions can give different values."""
    swaps = {}
    for name in sorted(trained.keys() & current.keys()):
        trained_version, current_version = trained[name], current[name]
        if _has_same_specialist(trained_version, current_version):
            trained_version = trained_version.model_copy(update={"specialist": current_version.specialist})
        # The size is arbitrary, but must be equal for both.
        if trained_version.compute_fingerprint((1, 1)) != current_version.compute_fingerprint((1, 1)):
            swaps[name] = CueSwap(trained[name], current_version)
    return swaps
