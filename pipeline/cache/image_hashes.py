"""Duplicate detection for cached images: by file content, or by perceptual hash confirmed on the pixels."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import cv2
import numpy as np

from ...common.errors import ThirdEyeError
from ...common.geometry.undistortion import get_undistortion
from ...common.hashing import compute_digest
from ...common.progress import create_progress_bar
from .cache import Cache
from .frame_table import FrameRecord
from .store import HASHES_KEY

THUMBNAIL_SIDE, SIGNATURE_LENGTH = 16, 32
# Distances between signatures, which are unit vectors. A copy at half the size and JPEG quality 60 lies within
# about 0.04 of its original, the nearest two frames of KITTI-414 lie 0.12 apart, and unrelated images about 1.2.
DUPLICATE_DISTANCE, SAME_SCENE_DISTANCE = 0.05, 0.6
# Fixed random signs. They come from a hash because a generator's output may change with NumPy's version.
_SIGN_BYTES = hashlib.shake_128(b"thirdeye").digest(SIGNATURE_LENGTH * THUMBNAIL_SIDE**2 // 8)
_PROJECTION = np.unpackbits(np.frombuffer(_SIGN_BYTES, np.uint8)).reshape(SIGNATURE_LENGTH, -1) * np.float32(2) - 1

# With a fixed camera, all signatures match. The nearest MAX_CANDIDATES are ranked by a larger thumbnail, and the
# first MAX_COMPARISONS are compared on the pixels, so time is linear in the number of frames.
MAX_CANDIDATES, RANKING_SIDE, MAX_COMPARISONS = 256, 32, 3
COMPARISON_SIDE = 160  # pixels, on the long side
# A copy may differ by these multiples of the local edge contrast and of the whole image's 95th-percentile difference,
# plus MAX_LOCAL_DIFFERENCE 8-bit levels.
EDGE_TOLERANCE, NOISE_TOLERANCE, MAX_LOCAL_DIFFERENCE = 0.2, 4, 6
# The values of `Source.settings` that readers include in the digest of an image file.
READER_SETTINGS = ("", "8 bits over white")


def compute_signature(rgb: np.ndarray) -> np.ndarray:
    """Return the perceptual hash of `rgb`, (3, H, W) uint8: a (32,) unit vector, or zeros for a uniform image.

    It is robust to scaling and compression, and the image cannot be reconstructed from it.
    """
    thumbnail = _compute_thumbnail(rgb, THUMBNAIL_SIDE)
    projected = _PROJECTION @ (thumbnail - thumbnail.mean())
    return projected / np.linalg.norm(projected) if np.ptp(thumbnail) > 1 else 0 * projected


def _compute_thumbnail(rgb: np.ndarray, side: int) -> np.ndarray:
    gray = cv2.addWeighted(rgb[0], 0.5, rgb[2], 0.5, 0, dtype=cv2.CV_32F) + rgb[1]
    return cv2.resize(gray, (side, side), interpolation=cv2.INTER_AREA).ravel()


def measure_local_difference(first_rgb: np.ndarray, second_rgb: np.ndarray, size: Sequence[int]) -> float:
    """Return by how many 8-bit levels the largest difference between two images exceeds their noise.

    Scaling, compression and sensor noise leave residuals across the whole image. A moving object leaves a local one.

    Args:
        first_rgb: (3, H, W) uint8.
        second_rgb: (3, H', W') uint8, with the same field of view.
        size: The largest height and width at which both images have detail.
    """
    scale = min(COMPARISON_SIDE / max(size), 1)
    height, width = (max(round(side * scale), 1) for side in size)
    images = []
    for rgb in first_rgb, second_rgb:
        resized = cv2.resize(cv2.merge(list(rgb)).astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        luma, *chroma = cv2.split(cv2.cvtColor(resized, cv2.COLOR_RGB2YCrCb))
        # JPEG and video codecs store chroma at half the resolution.
        image = cv2.merge([cv2.GaussianBlur(luma, (0, 0), 1), cv2.GaussianBlur(cv2.merge(chroma), (0, 0), 2)])
        images.append(image - image.mean((0, 1)))
    deviations = [image.std((0, 1)) + 1e-3 for image in images]
    first, second = (
        image * np.minimum(*deviations) / deviation for image, deviation in zip(images, deviations, strict=True)
    )
    difference = np.abs(first - second)
    # Resampling and compression leave residuals in proportion to the contrast of nearby edges that both images share.
    edge_contrast = np.minimum(_measure_edge_contrast(first), _measure_edge_contrast(second))
    peaks = (difference - EDGE_TOLERANCE * edge_contrast[..., None]).max((0, 1))
    return float((peaks - NOISE_TOLERANCE * np.quantile(difference, 0.95, axis=(0, 1))).max())


def _measure_edge_contrast(image: np.ndarray) -> np.ndarray:
    """Return the largest gradient of `image`, (H, W, C), in any channel within two pixels, as (H, W)."""
    gradient = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(2)
    return cv2.dilate(gradient, np.ones((5, 5), np.uint8))


class CachedImage(NamedTuple):
    """A frame whose image a cache holds."""

    cache: Cache
    row: FrameRecord

    def read_view(self, view: int) -> np.ndarray:
        """Return `view` of the image, (3, H, W) uint8: 0 as cached, 1 with the lens distortion restored."""
        rgb = self.cache.image.read([self.row])[0]["value"]
        if view and (lens := get_undistortion(self.row.distorted_calibration, self.cache.manifest.size)):
            return np.stack([lens.distort_map(channel) for channel in rgb])
        return rgb

    def is_duplicate(self, other: CachedImage, view: int) -> bool:
        """Return whether `view` of this image and of `other` differ only by scaling, compression and noise."""
        sizes = [size for image in (self, other) for size in (image.cache.manifest.size, image.row.box[2:])]
        difference = measure_local_difference(self.read_view(view), other.read_view(view), np.min(sizes, 0).tolist())
        return difference <= MAX_LOCAL_DIFFERENCE


def _parse_digest(digest: str) -> int:
    return int.from_bytes(bytes.fromhex(digest), signed=True)


def _load_digest_aliases(cache: Cache) -> dict[int, list[int]]:
    """Map each image digest of `cache` to the digests that the same file has under each of READER_SETTINGS."""
    aliases: dict[int, list[int]] = {}
    with suppress(ValueError, TypeError, AttributeError):  # without this optional file, signatures find the copies
        for entry in json.loads(cache.store.read(HASHES_KEY) or b"{}").values():
            file_hashes = [entry.partition(" ")[2]]
            digests = [_parse_digest(compute_digest(file_hashes, settings)) for settings in READER_SETTINGS]
            aliases |= dict.fromkeys(digests, digests)
    return aliases


def _list_images(cache: Cache, rows: Sequence[FrameRecord]) -> list[CachedImage | None]:
    missing_slots = {row.slot for row in cache.image.find_missing_frames(rows)}
    return [None if row.slot in missing_slots else CachedImage(cache, row) for row in rows]


@dataclass(frozen=True)
class ImageHashes:
    """The hashes of N images.

    Attributes:
        digests: (N, len(READER_SETTINGS) + 1) int64: the frame's image digest, then its aliases.
        signatures: (N, 2, 32) float32, for each view of `CachedImage.read_view`. Zeros where there is none.
        images: The pixels of each image, or None where no available cache holds them.
    """

    digests: np.ndarray
    signatures: np.ndarray
    images: list[CachedImage | None]

    @classmethod
    def compute(cls, cache: Cache, rows: Sequence[FrameRecord]) -> Self:
        """Hash `rows` of `cache`. A frame whose image is not stored has digests but no signature."""
        images, aliases = _list_images(cache, rows), _load_digest_aliases(cache)
        digests = np.empty((len(rows), len(READER_SETTINGS) + 1), np.int64)
        signatures = np.zeros((len(rows), 2, SIGNATURE_LENGTH), np.float32)
        with create_progress_bar("compare", len(rows)) as progress_bar:
            for index, (row, image) in enumerate(zip(rows, images, strict=True)):
                digests[index] = digest = _parse_digest(row.image_digest)
                digests[index, 1:] = aliases.get(digest, digest)
                if image and row.is_active:
                    signatures[index] = [
                        compute_signature(image.read_view(view))
                        for view in range(2 if row.distorted_calibration else 1)
                    ]
                progress_bar.update()
        return cls(digests, signatures, images)

    @classmethod
    def from_arrays(cls, digests: np.ndarray, signatures: np.ndarray) -> Self:
        """Build hashes without images from `digests`, (M,) int64, and `signatures`, (M, 32) float32."""
        all_digests = np.repeat(digests[:, None], len(READER_SETTINGS) + 1, 1)
        return cls(all_digests, np.repeat(signatures[:, None], 2, 1), [None] * len(digests))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arguments of `from_arrays`, with one entry for each distinct pair of digest and signature."""
        digests, signatures = np.repeat(self.digests[:, 0], 2), self.signatures.reshape(-1, SIGNATURE_LENGTH)
        entries = np.hstack([digests[:, None], signatures.view(np.int32)])
        indices = np.sort(np.unique(entries, axis=0, return_index=True)[1])
        return {"digests": digests[indices], "signatures": signatures[indices]}

    @classmethod
    def concatenate(cls, hash_sets: Sequence[ImageHashes]) -> Self:
        """Join `hash_sets`, which may be empty, in order."""
        hash_sets = [cls.from_arrays(np.empty(0, np.int64), np.empty((0, SIGNATURE_LENGTH), np.float32)), *hash_sets]
        return cls(
            np.concatenate([hashes.digests for hashes in hash_sets]),
            np.concatenate([hashes.signatures for hashes in hash_sets]),
            [image for hashes in hash_sets for image in hashes.images],
        )

    def select(self, mask: np.ndarray | list[bool]) -> ImageHashes:
        """Return the hashes for which `mask`, (N,) bool, is true."""
        indices = np.flatnonzero(mask)
        return ImageHashes(self.digests[indices], self.signatures[indices], [self.images[index] for index in indices])

    def match_rows(self, rows: Sequence[FrameRecord]) -> np.ndarray:
        """Return a mask, (len(rows),) bool, of the `rows` whose image digest is among these hashes."""
        return np.isin(np.array([_parse_digest(row.image_digest) for row in rows], np.int64), self.digests)

    def attach_images(self, caches: Sequence[Cache]) -> ImageHashes:
        """Return these hashes with the pixels of each image that one of `caches` holds, even as a dropped frame."""
        images_by_digest: dict[int, CachedImage] = {}
        for cache in caches:
            rows = [cache.rows[slot] for slot in np.flatnonzero(self.match_rows(cache.rows))]
            for image in filter(None, _list_images(cache, rows)):
                images_by_digest.setdefault(_parse_digest(image.row.image_digest), image)
        digests = self.digests[:, 0].tolist()
        images = [image or images_by_digest.get(digest) for image, digest in zip(self.images, digests, strict=True)]
        return ImageHashes(self.digests, self.signatures, images)

    def find_duplicates(self, references: ImageHashes) -> np.ndarray:
        """Return, for each image, the index of a duplicate in `references`, or -1. The shape is (N,).

        Where the pixels of either image are unavailable, matching signatures count as a duplicate.
        """
        index_by_digest = {digest: index for index, row in enumerate(references.digests.tolist()) for digest in row}
        matches = np.array(
            [max(index_by_digest.get(digest, -1) for digest in row) for row in self.digests.tolist()], int
        )
        if index_by_digest:
            has_lens = any(image and image.row.distorted_calibration for image in (*self.images, *references.images))
            for view in range(2 if has_lens else 1):
                search = _SignatureSearch(references, view)
                for index in np.flatnonzero((matches < 0) & self.signatures[:, view].any(1)):
                    matches[index] = search.find_duplicate(self.signatures[index, view], self.images[index])
        return matches


class _SignatureSearch:
    """A nearest-neighbour index over one view of the reference images."""

    def __init__(self, references: ImageHashes, view: int) -> None:
        from scipy.spatial import KDTree  # imported lazily: most users of the cache do not need SciPy

        self.images, self.view = references.images, view
        self.tree = KDTree(references.signatures[:, view])
        self.load_thumbnail = lru_cache(maxsize=16_384)(lambda index: self._read_thumbnail(self.images[index]))

    def _read_thumbnail(self, image: CachedImage | None) -> np.ndarray | None:
        with suppress(ThirdEyeError):  # a damaged cache of another run must not stop this one
            return _compute_thumbnail(image.read_view(self.view), RANKING_SIDE) if image else None
        return None

    def find_duplicate(self, signature: np.ndarray, image: CachedImage | None) -> int:
        """Return the index of a reference that duplicates `image`, whose hash is `signature`, or -1."""
        distances, indices = self.tree.query(signature, MAX_CANDIDATES, distance_upper_bound=DUPLICATE_DISTANCE)
        if not (candidates := indices[np.isfinite(distances)].tolist()):
            return -1
        if image is None or (thumbnail := self._read_thumbnail(image)) is None:
            return candidates[0]
        references: list[np.ndarray] = []
        for index in candidates:
            if (reference := self.load_thumbnail(index)) is None:
                return index
            references.append(reference)
        differences: np.ndarray = np.stack(references) - thumbnail
        errors = differences.var(1)
        for index in (candidates[rank] for rank in np.argsort(errors)[:MAX_COMPARISONS]):
            if (reference := self.images[index]) and image.is_duplicate(reference, self.view):
                return index
        return -1
