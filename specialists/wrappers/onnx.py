"""A specialist from an ONNX file and a TOML description of its input and outputs."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator
from torch import Tensor

from ...common.errors import PluginError, ResourceError, format_truncated_list, translate_errors
from ...common.geometry.tensors import resample_maps
from ...common.onnx_runtime import import_onnxruntime
from ...common.strict_model import StrictModel
from ..classical.blur import BLUR
from ..core.base import CueMap, Images, Specialist
from ..core.cues import EDGES, LAYOUT, NORMALS, Cue
from ..core.variance import MIRRORED_VIEWS, compute_mirror_log_variance
from ..core.weights import compute_sha256
from .onnx_session import OnnxSession

BUILT_IN_CUES = {cue.name: cue for cue in (EDGES, NORMALS, LAYOUT, BLUR)}
InputSide = Annotated[int, Field(gt=0, le=4096)]  # pixels; the limit of a cache's and an export's size


def is_onnx_description(name: str) -> bool:
    """Return whether the specialist `name` is the path of an ONNX description."""
    return name.lower().endswith(".toml")


class OnnxInput(StrictModel):
    """The [input] table. The input is (scale * image - mean) / std, (1, 3, height, width), for an image in [0, 1]."""

    size: tuple[InputSide, InputSide] | None = None  # height, width; by default the image's size
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: PositiveFloat = 1
    mean: tuple[float, float, float] = (0, 0, 0)  # in the order of `channels`
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)


class OnnxOutputs(StrictModel):
    """The [output] table: the names of the model's outputs."""

    value: str
    log_variance: str | None = None


class OnnxDescription(StrictModel):
    """The content of a description file. Its `cue`, `input` and `output` are part of the fingerprint."""

    model: Path  # relative to the description
    cue: Cue
    input: OnnxInput = OnnxInput()
    output: OnnxOutputs
    parameters: NonNegativeInt = 0
    licence: str = Specialist.licence

    @field_validator("cue", mode="before")
    @classmethod
    def _resolve_cue_name(cls, cue: object) -> object:
        if isinstance(cue, str) and cue not in BUILT_IN_CUES:
            raise ValueError(f"expected one of {', '.join(BUILT_IN_CUES)} or a [cue] table, got {cue!r}")
        return BUILT_IN_CUES[cue] if isinstance(cue, str) else cue


def _iterate_external_locations(message: Any) -> Iterator[str]:
    """Yield the external data location of each tensor in the ONNX protobuf `message`, at any nesting depth."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (os.fsdecode(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _iterate_external_locations(child)


class OnnxSpecialist(Specialist):
    """A specialist that onnxruntime runs.

    Args:
        description_path: The TOML description.
        weights: An ONNX file that replaces the description's `model`.

    Raises:
        PluginError: The description is missing or invalid.
    """

    def __init__(self, description_path: Path, weights: Path | None = None) -> None:
        super().__init__(weights)
        self.description_path = description_path
        hint = "Pass a UTF-8 TOML file with the keys listed in docs/paper-specialists.md."
        with translate_errors(f"Cannot use {description_path}", hint, error_type=PluginError):
            self.description = OnnxDescription.model_validate(tomllib.loads(description_path.read_text("utf-8-sig")))
        self.model_path = weights or description_path.parent / self.description.model
        self.cue = self.description.cue
        self.parameters = self.description.parameters
        self.licence = self.description.licence
        self.source = str(self.model_path)
        if self.description.output.log_variance is None:
            self.variance = MIRRORED_VIEWS

    def identity(self) -> dict[str, str]:
        import_onnxruntime(self.description_path)
        return {
            "weights": "+".join(compute_sha256(path) for path in self.list_model_files()),
            "description": self.description.model_dump_json(include={"cue", "input", "output"}),
        }

    def load(self, device: torch.device) -> None:
        self.session = OnnxSession(self.model_path, device)
        if (input_count := len(self.session.input_shapes)) != 1:
            raise PluginError(
                f"{self.model_path} has {input_count} inputs. Export it with the image as its only input."
            )
        available_names = self.session.output_names
        self.output_names = list(self.description.output.model_dump(exclude_none=True).values())
        if unknown_names := [name for name in self.output_names if name not in available_names]:
            raise PluginError(
                f"{self.model_path} has no output {format_truncated_list(unknown_names)}; it has "
                f"{format_truncated_list(available_names)}. Correct [output] in {self.description_path}."
            )

    def __call__(self, images: Images) -> CueMap:
        outputs = self._run_batch(images)
        if self.description.output.log_variance is not None:
            return CueMap(*outputs)
        log_variance = compute_mirror_log_variance(self.cue, images, outputs[0], lambda view: self._run_batch(view)[0])
        return CueMap(outputs[0], log_variance)

    def _preprocess_images(self, images: Images) -> Tensor:
        """Return the model's input, (B, 3, h, w) on the CPU."""
        config = self.description.input
        pixels = resample_maps(images.rgb, config.size or images.size).cpu()
        mean, std = torch.tensor([config.mean, config.std])[:, :, None, None]
        if config.channels == "bgr":
            pixels = pixels.flip(1)
        return (config.scale * pixels - mean) / std

    def _run_batch(self, images: Images) -> list[Tensor]:
        """Return the value, followed by the log-variance if the model outputs one, on the cue's grid."""
        # One frame per call, since many exports fix the batch size at 1.
        frame_outputs = [self._run_frame(pixels) for pixels in self._preprocess_images(images).split(1)]
        grid = self.cue.grid(*images.size)
        outputs = [resample_maps(torch.cat(frames).to(images.rgb), grid) for frames in zip(*frame_outputs, strict=True)]
        if self.cue == NORMALS:  # resampling shortens unit vectors
            outputs[0] = F.normalize(outputs[0], dim=1)
        return outputs

    def _run_frame(self, pixels: Tensor) -> list[Tensor]:
        """Return the described outputs, each (1, C, h, w), for `pixels`, (1, 3, H, W)."""
        [declared_shape] = self.session.input_shapes.values()
        failure = (
            f"{self.model_path} failed on a float32 input of shape {tuple(pixels.shape)}; it declares {declared_shape}"
        )
        hint = f"Set 'size' under [input] in {self.description_path}, or export it again."
        with translate_errors(failure, hint, Exception, error_type=PluginError):
            outputs = self.session([pixels], self.output_names)
        output_maps = []
        for name, output, channels in zip(self.output_names, outputs, (self.cue.channels, 1), strict=False):
            output_map = output[:, None] if output.ndim == 3 else output
            if output_map.ndim != 4 or output_map.shape[:2] != (1, channels):
                raise PluginError(
                    f"The output {name} of {self.model_path} has shape {tuple(output.shape)}, not (1, {channels}, h, "
                    f"w). Correct [output] or the cue in {self.description_path}."
                )
            output_maps.append(output_map)
        return output_maps

    def list_model_files(self) -> list[Path]:
        """Return the model's path, followed by its external data files, which PyTorch's exporter writes by default.

        Raises:
            PluginError: The model cannot be read.
            ResourceError: The onnx package is not installed.
        """
        try:
            import onnx
            from google.protobuf.message import DecodeError
        except ImportError as error:
            raise ResourceError(f"{self.description_path} needs onnx. Run: pip install 'thirdeye[onnx]'") from error

        hint = f"Correct 'model' in {self.description_path}, or set `weights={{{self.cue.name!r}: 'FILE'}}`."
        with translate_errors(f"Cannot read {self.model_path}", hint, error_type=PluginError):
            content = self.model_path.read_bytes()
        try:
            locations = set(_iterate_external_locations(onnx.load_model_from_string(content)))
        except DecodeError:  # onnxruntime also reads its own .ort format, and `load` reports an invalid file
            return [self.model_path]
        external_paths = [self.model_path.parent / location for location in sorted(locations)]
        return [self.model_path, *filter(Path.is_file, external_paths)]
