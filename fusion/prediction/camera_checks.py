"""Check that intrinsics without an image size are applied to images of one size only."""

from ...common.errors import ConfigurationError
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size


class ImageSizeGuard:
    """Rejects a second image size within one call, if the camera specifies no size.

    Args:
        focal: The focal length in pixels, if any. It overrides `calibration`, and also applies to a rotated image.
        calibration: The calibration, if any.
    """

    def __init__(self, focal: float | None, calibration: Calibration | None) -> None:
        self.focal = focal
        self.is_active = bool(focal or (calibration and not calibration.size))
        self._first_image: tuple[object, Size] | None = None

    def check_size(self, name: object, size: Size) -> None:
        """Raise ConfigurationError if `size`, of the image `name`, differs from the first size checked."""
        first_name, first_size = self._first_image = self._first_image or (name, size)
        if not self.is_active or size == first_size or (self.focal and size == first_size[::-1]):
            return
        camera = f"`focal={self.focal:g}`" if self.focal else "The calibration in `intrinsics` or `camera`"
        raise ConfigurationError(
            f"{camera} is in pixels and specifies no image size, but {first_name} is {first_size[0]}x{first_size[1]} "
            f"and {name} is {size[0]}x{size[1]}. Predict each size separately with its own values, or pass a `camera` "
            "file that specifies its width and height."
        )
