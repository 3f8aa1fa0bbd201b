"""Named evaluation protocols, which fix the ground truth, the scored pixels and the depth cap."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...common.errors import CacheError, ConfigurationError
from ...common.geometry.images import compute_kb_crop
from ...pipeline.cache import MIN_DEPTH, Cache, DatasetInfo, FrameRecord
from .alignment import ALIGNMENTS, align_depth
from .metrics import KITTI_METRICS, compute_depth_metrics, compute_kitti_metrics

Crop = tuple[slice, slice]


def _compute_garg_crop(height: int, width: int, top: int = 0, left: int = 0) -> Crop:
    rows = slice(top + int(0.40810811 * height), top + int(0.99189189 * height))
    columns = slice(left + int(0.03594771 * width), left + int(0.96405229 * width))
    return rows, columns


def _compute_kb_garg_crop(height: int, width: int) -> Crop:
    top, left, kb_height, kb_width = compute_kb_crop((height, width))
    return _compute_garg_crop(kb_height, kb_width, top, left)


@dataclass(frozen=True)
class EvaluationProtocol:
    """The rules by which predictions are scored on a dataset.

    Attributes:
        name: The name that the `protocol` parameter takes.
        ground_truth: The name of the cache layer under truth/.
        max_depth: The cap in metres, to which predictions are clamped, or None.
        description: A summary of the ground truth and the crop.
        ground_truth_source: The dataset files that provide the ground truth, for error messages.
        crop: A function from the ground truth's height and width to the scored region.
        published_frames: The size of the published split, or None if there is none.
        camera: If set, only sequences whose name has this suffix are scored.
        caps_ground_truth: Whether ground truth at or beyond `max_depth` is excluded.
        trims_outliers: Whether the farthest 2% and then the nearest 1% of the ground truth are excluded.
        alignment: A key of `ALIGNMENTS`.
        has_custom_test_list: Whether the user's split file replaces the published test split.
        published_split: The split that `published_frames` counts.
        compute_metrics: A function from the scored pixels' predicted and true depth to the metrics.
        headline_metrics: The keys of the metrics that a comparison's tables show.
    """

    name: str
    ground_truth: str
    max_depth: float | None
    description: str
    ground_truth_source: str
    crop: Callable[[int, int], Crop] = lambda height, width: (slice(None), slice(None))
    published_frames: int | None = None
    camera: str = ""
    caps_ground_truth: bool = True
    trims_outliers: bool = False
    alignment: str = "none"
    has_custom_test_list: bool = False
    published_split: str = "test"
    compute_metrics: Callable[[np.ndarray, np.ndarray], dict[str, float]] = compute_depth_metrics
    headline_metrics: tuple[str, ...] = ("abs_rel", "sq_rel", "rmse", "rmse_log", "delta1", "delta2", "delta3")

    def describe(self) -> str:
        """Return a one-line summary. It is hashed into output directory names and cached scores' file names."""
        cap_prefix = "" if self.caps_ground_truth else "predictions "
        cap = f"{cap_prefix}up to {self.max_depth:g} m" if self.max_depth else "no cap"
        suffix = "; the frames of your own list, not the published ones" if self.has_custom_test_list else ""
        return f"{self.description}; {cap}; {ALIGNMENTS[self.alignment]}{suffix}"

    def matches_camera(self, row: FrameRecord) -> bool:
        """Return whether `row` is from a camera that this protocol scores."""
        return row.sequence.endswith(self.camera)

    def can_score(self, row: FrameRecord) -> bool:
        """Return whether `row` is from a scored camera and has this protocol's ground truth."""
        return self.matches_camera(row) and self.ground_truth in row.truths

    def is_unlisted(self, row: FrameRecord) -> bool:
        """Return whether `row` has a lidar scan, and lacks this ground truth only for not being on Eigen's list."""
        return self.ground_truth == "lidar_x" and "lidar" in row.truths and not self.can_score(row)

    @property
    def missing_truth_reason(self) -> str:
        """The reason reported for frames without this ground truth. They may have another kind."""
        return f"having no valid {'annotated depth' if self.ground_truth == 'annotated' else 'ground truth'}"

    def count_split_frames(self, rows: Sequence[FrameRecord]) -> int:
        """Return the published size of the split whose cached frames are `rows`, or else its cached size."""
        is_published = rows[0].split == self.published_split and not self.has_custom_test_list
        if is_published and self.published_frames:
            return self.published_frames
        return sum(map(self.matches_camera, rows))

    def compute_valid_mask(self, ground_truth: np.ndarray) -> np.ndarray:
        """Return the (H, W) boolean mask of the scored pixels of `ground_truth`, (H, W) in metres."""
        mask = np.zeros(ground_truth.shape, bool)
        mask[self.crop(*ground_truth.shape)] = True
        upper_bound = self.max_depth if self.caps_ground_truth and self.max_depth else math.inf
        mask &= (ground_truth > MIN_DEPTH) & (ground_truth < upper_bound)
        if self.trims_outliers and np.count_nonzero(mask) > 10:
            mask &= ground_truth <= np.percentile(ground_truth[mask], 98)
            mask &= ground_truth >= np.percentile(ground_truth[mask], 1)
        return mask

    def align_and_clamp(
        self, predicted: np.ndarray, ground_truth: np.ndarray, mask: np.ndarray, frame_id: str
    ) -> np.ndarray:
        """Return `predicted`, (H, W), aligned to `ground_truth` over `mask` and clamped. Errors name `frame_id`."""
        predicted = align_depth(predicted, ground_truth, mask, self.alignment, frame_id, self.max_depth)
        return predicted.clip(MIN_DEPTH, self.max_depth).astype(np.float32)


_KITTI_ANNOTATED_SOURCE = "KITTI's annotated depth, data_depth_annotated.zip"
_KITTI_LIDAR_SOURCE = "the drives' velodyne_points, from KITTI raw"
_DDAD_SOURCE = "the scenes' point_cloud directories, from DDAD"

_EIGEN_652 = EvaluationProtocol(
    name="eigen-652",
    ground_truth="annotated",
    max_depth=80,
    description="annotated depth, Garg crop of the full frame",
    ground_truth_source=_KITTI_ANNOTATED_SOURCE,
    crop=_compute_garg_crop,
    published_frames=652,
)
_EIGEN_652_KB = replace(
    _EIGEN_652, name="eigen-652-kb", description="annotated depth, KB crop then Garg crop", crop=_compute_kb_garg_crop
)
_EIGEN_697 = EvaluationProtocol(
    name="eigen-697",
    ground_truth="lidar_x",
    max_depth=80,
    description="one lidar scan as monodepth2 projects it, Garg crop",
    ground_truth_source=_KITTI_LIDAR_SOURCE,
    crop=_compute_garg_crop,
    published_frames=697,
)
# Only test frames have the ground truth of eigen-697, so the scans of other frames are scored as camera z.
_KITTI_LIDAR = EvaluationProtocol(
    name="kitti-lidar",
    ground_truth="lidar",
    max_depth=80,
    description="one lidar scan as camera z, Garg crop",
    ground_truth_source=_KITTI_LIDAR_SOURCE,
    crop=_compute_garg_crop,
)
_NYU_EIGEN = EvaluationProtocol(
    name="nyu-eigen",
    ground_truth="depth",
    max_depth=10,
    description="Eigen crop",
    ground_truth_source="the sync_depth files",
    crop=lambda height, width: (slice(45, 471), slice(41, 601)),
    published_frames=654,
)
_KITTI_2015 = EvaluationProtocol(
    name="kitti2015",
    ground_truth="depth",
    max_depth=80,
    description=(
        "disparity as depth, by each scene's calibration or else the customary focal length and 0.54 m; the whole frame"
    ),
    ground_truth_source="training/disp_occ_0, from data_scene_flow.zip",
    published_frames=200,
    caps_ground_truth=False,
)
_KITTI_BENCHMARK = EvaluationProtocol(
    name="kitti-benchmark",
    ground_truth="depth",
    max_depth=None,
    description="annotated depth, the whole 352x1216 image",
    ground_truth_source="val_selection_cropped/groundtruth_depth, from data_depth_selection.zip,",
    published_frames=1000,
    published_split="val",
    compute_metrics=compute_kitti_metrics,
    headline_metrics=("silog", *KITTI_METRICS),
)
_DDAD = EvaluationProtocol(
    name="ddad",
    ground_truth="depth",
    max_depth=200,
    description="lidar, the front camera's whole frame",
    ground_truth_source=_DDAD_SOURCE,
    published_frames=3950,
    camera="camera_01",
)
_DDAD_ALL = replace(
    _DDAD, name="ddad-all", description="lidar, every camera's whole frame", published_frames=6 * 3950, camera=""
)
_MEGADEPTH = EvaluationProtocol(
    name="megadepth",
    ground_truth="depth",
    max_depth=None,
    description="depth of unknown unit, less its farthest 2% and nearest 1%",
    ground_truth_source="the scenes' depths directories, from MegaDepth v1",
    trims_outliers=True,
    alignment="median",
)
_PROTOCOLS_BY_DATASET = {
    "kitti": (_EIGEN_652, _EIGEN_652_KB, _EIGEN_697, _KITTI_LIDAR),
    "kitti2015": (_KITTI_2015,),
    "kitti2015-drives": (replace(_KITTI_2015, name="kitti2015-drives", published_frames=50),),
    "kitti-benchmark": (_KITTI_BENCHMARK,),
    "nyu": (_NYU_EIGEN,),
    "ddad": (_DDAD, _DDAD_ALL),
    "megadepth": (_MEGADEPTH,),
}


def list_protocols(dataset: DatasetInfo) -> list[EvaluationProtocol]:
    """Return the protocols of the sensor depth of `dataset`, followed by that of its computed labels, if any."""
    if dataset.labels == "sensor":
        return _list_sensor_protocols(dataset)
    against_labels = EvaluationProtocol(
        name=f"{dataset.name}-{dataset.labels}",
        ground_truth=dataset.labels,
        max_depth=dataset.max_depth,
        description=f"computed {dataset.labels} labels, not a sensor's depth; the whole frame",
        ground_truth_source=f"the inputs of {dataset.labels} labels",
        alignment="none" if dataset.metric else "median",
    )
    return [*_list_sensor_protocols(dataset), against_labels]


def _list_sensor_protocols(dataset: DatasetInfo) -> list[EvaluationProtocol]:
    """Return the published protocols of `dataset`, or a full-frame protocol if it has none."""
    if dataset.name in _PROTOCOLS_BY_DATASET:
        return list(_PROTOCOLS_BY_DATASET[dataset.name])
    full_frame = EvaluationProtocol(
        name=f"{dataset.name}-full",
        ground_truth="depth",
        max_depth=dataset.max_depth,
        description="the whole frame",
        ground_truth_source="depth maps",
        alignment="none" if dataset.metric else "median",
    )
    return [full_frame]


def select_protocols(
    cache: Cache, rows: list[FrameRecord], split: str, name: str | None, alignment: str | None = None
) -> list[EvaluationProtocol]:
    """Select the protocols to score under. A requested protocol is never substituted with another.

    Args:
        cache: The cache that holds `rows`.
        rows: The frames to be scored.
        split: The split of `rows`.
        name: The requested protocol. None selects every protocol whose ground truth `rows` have, and that of
            computed labels only if they have no sensor depth.
        alignment: A key of `ALIGNMENTS` that overrides each protocol's default.

    Returns:
        At least one protocol.

    Raises:
        ConfigurationError: If `name`, `split` or `alignment` is invalid for the dataset.
        CacheError: If none of `rows` has the required ground truth.
    """
    dataset = cache.manifest.dataset
    if alignment not in (None, *ALIGNMENTS):
        raise ConfigurationError(f"`align` must be one of {', '.join(ALIGNMENTS)}, got {alignment!r}.")
    if alignment == "none" and not dataset.metric:
        raise ConfigurationError(
            f"`align='none'` is invalid because the depth of {dataset.name} has no metric scale. Use `align='median'`."
        )
    available = list_protocols(dataset)
    candidates = [protocol for protocol in available if name in (None, protocol.name)]
    if not candidates:
        available_names = ", ".join(protocol.name for protocol in available)
        raise ConfigurationError(f"`protocol` must be one of {available_names} for {dataset.name}, got {name!r}.")
    if _KITTI_BENCHMARK in candidates and split == "test" and not any(map(_KITTI_BENCHMARK.can_score, rows)):
        raise ConfigurationError(
            f"KITTI does not publish the ground truth of the test frames in {cache.store}. Give `split='val'` to score "
            "val_selection_cropped."
        )
    if name is None and split == "test" and not dataset.own_test_list:
        candidates = [protocol for protocol in candidates if protocol is not _KITTI_LIDAR]
    if selected := [protocol for protocol in candidates if any(map(protocol.can_score, rows))]:
        selected = [protocol for protocol in selected if protocol.ground_truth != dataset.labels] or selected
        has_custom_test_list = dataset.own_test_list and split == "test"
        return [
            replace(protocol, alignment=alignment or protocol.alignment, has_custom_test_list=has_custom_test_list)
            for protocol in selected
        ]
    if name and any(map(candidates[0].is_unlisted, rows)):
        raise ConfigurationError(
            f"No {split} frame with a scan in {cache.store} is on Eigen's test list, which {name} scores. Use "
            f"`protocol={_KITTI_LIDAR.name!r}`."
        )
    raise CacheError(
        f"No {split} frame in {cache.store} has the ground truth that {candidates[0].name} requires. Add "
        f"{candidates[0].ground_truth_source} to the dataset, and extract again."
    )
