"""The manifest: a cache's root metadata, with the current version of each cue. Writing it commits a change."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_serializer

from ...common.atomic_io import write_atomically
from ...common.errors import CacheError, translate_errors
from ...common.geometry.images import Size
from ...common.hashing import compute_digest
from ...common.strict_model import StrictModel
from ...specialists.core.cues import LOG_VARIANCE_RANGE, Cue
from ..datasets.base import DatasetInfo, DatasetOptions
from .store import PROJECTIONS_KEY, Store

FORMAT = 3  # formats 1 and 2 have fewer fields and no computed labels, and are read without conversion
PathComponent = Annotated[str, Field(pattern=r"^[a-z0-9_]*$")]  # used as a path component
QUANTIZATION_STEPS = 254  # even, so that the midpoint of a range is exact; 255 is the fill value
_RESTORE_HINT = "Restore it from a copy, or extract into a new cache."


class FittedOn(StrictModel):
    """A specialist's training data, serialized as one string: `dataset` followed by `details`."""

    dataset: str
    details: str

    @classmethod
    def from_stored(cls, stored: str | FittedOn) -> FittedOn:
        """Parse the serialized string `stored`. An instance is returned unchanged."""
        if not isinstance(stored, str):
            return stored
        dataset, *_ = re.split("[ :]", stored)
        return cls(dataset=dataset, details=stored.removeprefix(dataset))

    @model_serializer
    def to_stored(self) -> str:
        """Return the serialized string."""
        return self.dataset + self.details


class CueVersion(StrictModel):
    """A cue together with the specialist and weights that compute it."""

    cue: Cue
    specialist: str
    revision: str
    identity: dict[str, str]  # weight hashes and any other settings that determine the specialist's output
    view: Literal["main", "mirror"] = "main"  # the cue of the mirrored image is a separate version
    weights: Path | None = None  # the path that the user passed
    weights_sha256: str = ""
    in_cache: bool = False  # whether `weights` names a projection that `extract` fitted, and that the cache holds
    variance: str = ""
    fitted_on: tuple[Annotated[FittedOn, BeforeValidator(FittedOn.from_stored)], ...] = ()
    stereo: bool = False  # whether the specialist also reads the right image

    def compute_fingerprint(self, size: Size) -> str:
        """Return a digest of all that determines the cue at the image `size`, apart from the frame itself."""
        cue = self.cue.model_dump(exclude={"description", "mirror_view"})
        encoding = QUANTIZATION_STEPS, LOG_VARIANCE_RANGE
        return compute_digest(cue, self.specialist, self.revision, self.identity, self.view, size, encoding)

    def with_local_weights(self, store: Store) -> CueVersion:
        """Return a copy whose `weights` is a local path if they are in `store`. From S3 they are downloaded once."""
        if not (self.in_cache and self.weights):
            return self
        key = f"{PROJECTIONS_KEY}/{self.weights.name}"
        if not store.is_remote:
            return self.model_copy(update={"weights": Path(store.location, key)})
        local_path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "thirdeye", self.weights.name)
        if not local_path.exists() and (content := store.read(key)):
            write_atomically(local_path, content)
        return self.model_copy(update={"weights": local_path})

    def make_mirrored_version(self) -> CueVersion:
        """Return the version that holds this cue for the mirrored image."""
        return self.model_copy(update={"view": "mirror"})


class Manifest(StrictModel):
    """The root metadata of a cache. docs/cache-format.md describes the fields."""

    format: int = FORMAT
    dataset: DatasetInfo
    options: DatasetOptions
    size: Size
    shard_frames: int = 16
    compact: bool = False  # coarser quantization and stronger compression; fixed at creation, like `size`
    table: PathComponent = ""  # the group under frames/ that holds the frame table
    slots: int = 0  # the length of every array's first axis
    truths: tuple[PathComponent, ...] = ()
    labels: dict[PathComponent, PathComponent] = {}  # the name of a computed ground truth -> its labeller's fingerprint
    extras: tuple[PathComponent, ...] = ()
    truth_size: Size = (0, 0)  # the maximum; smaller frames are aligned to the top left
    truth_chunk: Size = (0, 0)  # fixed by the first ground truth, so that a larger one forces no rewrite
    cues: dict[PathComponent, PathComponent] = {}  # name -> the current fingerprint
    mirror: bool = False  # whether to store the training frames' mirrored view of cues that set `mirror_view`
    mirrored: dict[
        PathComponent, PathComponent
    ] = {}  # name -> the fingerprint of the mirrored view of the current version
    versions: dict[PathComponent, CueVersion] = {}  # by fingerprint

    @property
    def current_fingerprints(self) -> list[str]:
        """The fingerprints of the current cue versions, including mirrored views."""
        return [*self.cues.values(), *self.mirrored.values()]


def read_manifest(store: Store) -> Manifest | None:
    """Return the manifest of `store`, or None if the location is unused.

    Raises:
        CacheError: The location holds other files, or the manifest is damaged or of an unsupported format.
    """
    not_a_cache_error = CacheError(
        f"{store} exists and is not a ThirdEye cache. It was not modified. Use another path."
    )
    if not store.is_remote and Path(store.location).is_file():
        raise not_a_cache_error
    if (root_json := store.read("zarr.json")) is None:
        if store.is_unused():
            return None
        raise not_a_cache_error
    try:
        content = json.loads(root_json)["attributes"]["thirdeye"]
        format_version, stored_digest = content["format"], content.pop("digest", None)
    except KeyError, TypeError:
        raise not_a_cache_error from None
    except ValueError as error:
        raise _make_damage_error(store, "it is not JSON") from error
    if format_version not in range(1, FORMAT + 1):
        raise CacheError(
            f"{store} has cache format {format_version}, and this ThirdEye reads up to {FORMAT}. "
            "Upgrade ThirdEye, or extract into a new cache."
        )
    if stored_digest != compute_digest(content):
        raise _make_damage_error(store, "it does not match its digest")
    with translate_errors(f"{store}/zarr.json is damaged", _RESTORE_HINT, error_type=CacheError):
        return Manifest.model_validate(content)


def _make_damage_error(store: Store, cause: str) -> CacheError:
    return CacheError(f"{store}/zarr.json is damaged: {cause}. {_RESTORE_HINT}")


def write_manifest(store: Store, manifest: Manifest) -> None:
    """Atomically write `manifest` to `store`, in the current format and with its digest."""
    content = manifest.model_dump(mode="json") | {"format": FORMAT}
    store.write_group("", {"thirdeye": content | {"digest": compute_digest(content)}})
