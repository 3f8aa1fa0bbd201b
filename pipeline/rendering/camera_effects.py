"""Post-processing that simulates a real camera: defocus, auto-exposure, a tone curve, vignetting and sensor noise."""

from random import Random
from typing import NamedTuple

import cv2
import numpy as np


class CameraEffects(NamedTuple):
    """The post-processing parameters of one scene."""

    defocus: float  # blur sigma at infinity, as a percentage of sqrt(height * width); 0 is a pinhole
    vignette: float  # fraction of brightness lost in the corners
    target_brightness: float  # mean intensity targeted by auto-exposure, in [0, 1]
    gamma: float
    saturation: float  # 1 leaves colors unchanged
    noise_std: float  # relative to white

    def process_image(self, rgb: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """Apply the effects to a rendered image.

        Args:
            rgb: (H, W, 3) uint8.
            depth: (H, W) in metres. The focus distance is the lower quartile of its central crop.

        Returns:
            (H, W, 3) uint8.
        """
        if self.defocus:
            rgb = self._apply_defocus(rgb, depth)
        gain = np.clip((255 * self.target_brightness / (rgb.mean() + 1)) ** 0.7, 0.92, 2)
        color_matrix = gain * (self.saturation * np.eye(3) + (1 - self.saturation) / 3)
        tone_curve = np.linspace(0, 1, 256, dtype=np.float32) ** self.gamma
        image = cv2.LUT(cv2.transform(rgb, color_matrix), tone_curve)

        y_squared, x_squared = (np.linspace(-1, 1, size, dtype=np.float32) ** 2 / 2 for size in depth.shape)
        vignette_gain = 1 - self.vignette * (y_squared[:, None] + x_squared)
        # Seeding from the image makes the noise deterministic, but different in each frame.
        noise = np.random.default_rng(int(rgb.sum())).standard_normal((*depth.shape, 1), np.float32)
        image = image * vignette_gain[..., None] + self.noise_std * noise
        return cv2.convertScaleAbs(image.clip(0), alpha=255)

    def _apply_defocus(self, rgb: np.ndarray, depth: np.ndarray) -> np.ndarray:
        height, width = depth.shape
        central_crop = depth[height // 4 : height - height // 4, width // 4 : width - width // 4]
        focus_distance = np.quantile(central_crop, 0.25)
        blur_weight = np.square(1 - focus_distance / depth).clip(0, 1).astype(np.float32)
        blurred = cv2.GaussianBlur(rgb, (0, 0), 0.01 * self.defocus * depth.size**0.5)
        return cv2.blendLinear(rgb, blurred, 1 - blur_weight, blur_weight)


def sample_camera_effects(rng: Random, max_defocus: float) -> CameraEffects:
    """Sample effects from `rng`. `defocus` is 0 with probability 2/3, and otherwise uniform up to `max_defocus`."""
    return CameraEffects(
        defocus=rng.choice([0, 0, max_defocus]) * rng.random(),
        vignette=0.35 * rng.random() ** 2,
        noise_std=0.015 * rng.random() ** 2,
        target_brightness=rng.uniform(0.35, 0.62),
        gamma=1.1 * 1.4 ** rng.uniform(-1, 1),
        saturation=rng.uniform(0.6, 1.3),
    )
