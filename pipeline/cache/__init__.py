"""The Zarr store, in the format of docs/cache-format.md. `fusion` imports it only through this module."""

from ..datasets.base import SPLITS, DatasetInfo
from .cache import Cache
from .field_specs import FieldSpec
from .frame_table import FrameRecord
from .image_hashes import SAME_SCENE_DISTANCE, ImageHashes
from .layers import MIN_DEPTH, CueLayer
from .manifest import CueVersion, Manifest, PathComponent
from .reader import Batch, Reader
from .shards import compute_checksum
from .store import Store
