"""`prior=hf:MODEL`: a transformers depth model from the hub or a directory. Code shipped with it is never run."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.atomic_io import resolve_path
from ...common.errors import (
    ConfigurationError,
    DiskFullError,
    PluginError,
    ResourceError,
    ThirdEyeError,
    format_truncated_list,
    translate_disk_full_errors,
    translate_errors,
)
from ..core.base import Images, Specialist
from ..core.cues import INVERSE_PRIOR, METRIC_PRIOR, PRIOR_SKY_DEPTH
from ..core.weights import compute_sha256, download_from_hub
from ..dinov2.cpu import replace_linears_with_convolutions

PREFIX = "hf:"
_NAME_PATTERN = re.compile(r"hf:(?:(?P<kind>metres|inverse):)?(?P<model>.*?)(?:@(?P<revision>[^@/]+))?", re.DOTALL)
FAMILIES = {"depth_anything": "Depth Anything", "dpt": "DPT", "zoedepth": "ZoeDepth", "depth_pro": "Depth Pro"}
DOWNLOAD_HINT = "Check the name, or download the model into a directory and pass hf:DIRECTORY."
# Revision 1 let the image processor choose Depth Anything's input size, which can put 518 pixels on the long side.
SHORT_SIDE_REVISION = "2"
MAX_ASPECT_RATIO = 4  # beyond it the short side shrinks, which bounds the memory for a panorama
# Hub name, output kind, millions of parameters, and the licence that the publisher states.
PUBLISHED_MODELS = [
    ("LiheYoung/depth-anything-small-hf", "inverse", 25, "Apache-2.0"),
    ("LiheYoung/depth-anything-base-hf", "inverse", 97, "Apache-2.0"),
    ("LiheYoung/depth-anything-large-hf", "inverse", 335, "Apache-2.0"),
    *(
        (f"depth-anything/Depth-Anything-V2-{variant}{size}-hf", kind, million_parameters, licence)
        for variant, kind in (("", "inverse"), ("Metric-Indoor-", "metres"), ("Metric-Outdoor-", "metres"))
        for size, million_parameters, licence in (
            ("Small", 25, "Apache-2.0"),
            ("Base", 97, "CC-BY-NC-4.0"),
            ("Large", 335, "CC-BY-NC-4.0"),
        )
    ),
    ("Intel/dpt-hybrid-midas", "inverse", 122, "Apache-2.0"),
    ("Intel/dpt-large", "inverse", 342, "Apache-2.0"),
    ("Intel/dpt-beit-large-512", "inverse", 344, "MIT"),
    ("Intel/zoedepth-nyu-kitti", "metres", 345, "MIT"),
    ("apple/DepthPro-hf", "metres", 952, "Apple's research licence"),
]


def _parse_name(name: str) -> tuple[str | None, str, str | None]:
    """Return the output kind, model and hub revision in `hf:[KIND:]MODEL[@REVISION]`."""
    match = _NAME_PATTERN.fullmatch(name)
    assert match
    return match["kind"], match["model"], match["revision"]


def pin_name(name: str, weights: Path | None) -> tuple[str, Path | None]:
    """Resolve a user's `hf:` name to one that identifies the same model at any time and on any machine.

    Args:
        name: `hf:[KIND:]MODEL[@REVISION]` or `hf:[KIND:]DIRECTORY`.
        weights: The model's directory, if it was passed separately.

    Returns:
        The name and the weights. A hub model gains its commit, and a directory becomes the weights.

    Raises:
        ConfigurationError: `name` is neither a directory nor a hub name.
    """
    kind, model, revision = _parse_name(name)
    prefix = PREFIX + (f"{kind}:" if kind else "")
    directory = name.removeprefix(prefix)
    if weights:
        return name, weights
    if directory and os.path.isdir(resolve_path(directory)):
        return prefix + resolve_path(directory).name, resolve_path(directory)
    if "moge" in model.lower():
        raise ConfigurationError(
            f"{model} is not a transformers model. Use moge-2-s, moge-2-b or moge-2-l as the prior."
        )
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise ConfigurationError(
            f"{directory!r} is neither a directory nor a hub name. Pass hf:OWNER/MODEL or hf:DIRECTORY."
        )
    commit = download_from_hub(model, "config.json", DOWNLOAD_HINT, revision).parent.name
    return f"{prefix}{model}@{commit}", None


def _infer_output_kind(config: dict[str, Any], model: str, stated_kind: str | None) -> str:
    """Return "metres" or "inverse" for `model`, from its `config` and the kind that the user stated."""
    family = config.get("model_type")
    if family not in list(FAMILIES):
        raise PluginError(
            f"{model} is a {family!r} model, which is not supported. Use one of {', '.join(FAMILIES.values())}, or "
            "wrap it as a custom specialist."
        )
    kind = "metres"
    if family == "depth_anything":
        kind = "metres" if config.get("depth_estimation_type") == "metric" else "inverse"
        if kind == "inverse" and "metric" in model.lower() and not stated_kind:  # loads, but gives invalid depth
            raise PluginError(
                f'{model} is called metric, but its config.json is not. Add "depth_estimation_type": "metric" and '
                f'its "max_depth" there, or pass hf:inverse:{model} if it is relative.'
            )
    elif family == "dpt":  # no config field states the kind
        published_kinds = {name.partition("/")[2]: kind for name, kind, *_ in PUBLISHED_MODELS}
        kind_from_suffix = "metres" if model.endswith(("-nyu", "-kitti")) else ""
        if not (kind := stated_kind or published_kinds.get(model.rpartition("/")[2]) or kind_from_suffix):
            raise ConfigurationError(
                f"{model} is a DPT, whose config does not state whether it outputs metres or inverse depth. "
                f"Pass hf:metres:{model} or hf:inverse:{model}."
            )
    if stated_kind not in (None, kind):
        raise ConfigurationError(f"{model} outputs {kind}, not {stated_kind}. Omit the prefix '{stated_kind}:'.")
    return kind


def compute_short_side_size(image_size: tuple[int, ...], short_side: int, multiple: int) -> dict[str, int]:
    """Return the input height and width that put `short_side` pixels on the shorter side of `image_size`.

    The aspect ratio is kept up to rounding to `multiple`. The long side is at most MAX_ASPECT_RATIO * `short_side`.
    """
    scale = min(short_side / min(image_size), MAX_ASPECT_RATIO * short_side / max(image_size))
    height, width = (max(round(side * scale / multiple), 1) * multiple for side in image_size)
    return {"height": height, "width": width}


class _HeadSelector(nn.Module):
    """Wraps ZoeDepth's `heads`, which branch on a scene classifier, to run every head and select among the results."""

    def __init__(self, heads: Any) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, **inputs: Any) -> tuple[Tensor, Tensor]:
        depths, logits = [], []
        head_count = len(self.heads.bin_configurations)
        for forced_logits in torch.eye(head_count).split(1):

            def replace_logits(module: nn.Module, args: Any, output: Tensor, result: Tensor = forced_logits) -> Tensor:
                logits.append(output)
                return result

            with self.heads.mlp_classifier.register_forward_hook(replace_logits):
                depths.append(self.heads(**inputs)[0])
        return torch.cat(depths).index_select(0, logits[0].argmax(1)), logits[0]


@contextmanager
def _run_all_heads(model: Any) -> Iterator[None]:
    """Make a ZoeDepth `model` with several metric heads traceable. Other models are unaffected."""
    if len(getattr(model.config, "bin_configurations", ())) < 2:
        yield
        return
    model.metric_head = _HeadSelector(heads := model.metric_head)
    try:
        yield
    finally:
        model.metric_head = heads


class TransformersPrior(Specialist):
    """A depth prior from a transformers model.

    Args:
        name: The model, as `pin_name` returns it.
        weights: A directory that transformers saved. By default the model is downloaded.
        revision: The preprocessing revision that a cache or run recorded. By default the latest.
    """

    variance = "none: the fusion judges it by its agreement"

    def __init__(self, name: str, weights: Path | None = None, revision: str | None = None) -> None:
        super().__init__(weights)
        stated_kind, self.name, self.commit = _parse_name(name)
        if weights:
            path = weights / "config.json"
        else:
            path = download_from_hub(self.name, "config.json", DOWNLOAD_HINT, self.commit)
        hint = "Pass a directory that transformers saved."
        with translate_errors(f"Cannot read {path}", hint, (OSError, ValueError, TypeError), error_type=PluginError):
            config = dict(json.loads(path.read_bytes()))
        # transformers would download and run a kernel that the config names.
        if re.search(r'_implementation\w*": [^,]*/', json.dumps(config)):
            raise PluginError(f"{path} names code on the hub, which ThirdEye never runs. Remove that entry.")
        self.cue = METRIC_PRIOR if _infer_output_kind(config, self.name, stated_kind) == "metres" else INVERSE_PRIOR
        self.licence = next((licence for name, *_, licence in PUBLISHED_MODELS if name == self.name), self.licence)
        self.family, self.directory = config["model_type"], path.parent
        if self.family == "depth_anything" and revision != Specialist.revision:
            self.revision = SHORT_SIDE_REVISION

    def identity(self) -> dict[str, str]:
        if not find_spec("transformers"):
            raise ResourceError(f"hf:{self.name} needs transformers. Run: pip install 'thirdeye[priors]'")
        return {"weights": compute_sha256(self.weights)} if self.weights else {"commit": self.directory.name}

    def _download_files(self) -> None:
        commit = self.directory.name
        download_from_hub(self.name, "preprocessor_config.json", DOWNLOAD_HINT, commit)
        try:
            with translate_disk_full_errors():
                download_from_hub(self.name, "model.safetensors", DOWNLOAD_HINT, commit)
        except DiskFullError:
            raise
        except ThirdEyeError:  # older models have only this file, which transformers reads without running pickled code
            download_from_hub(self.name, "pytorch_model.bin", DOWNLOAD_HINT, commit)

    def load(self, device: torch.device) -> None:
        import transformers

        if not self.weights:
            self._download_files()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        safe_options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        # Depth Pro need not estimate the field of view, since the intrinsics are known.
        overrides: dict[str, Any] = {"use_fov_model": False} if self.family == "depth_pro" else {}
        hint = "Save the model and its image processor there again."
        with translate_errors(f"Cannot load {self.directory}", hint, Exception, error_type=PluginError):
            self.processor = transformers.AutoImageProcessor.from_pretrained(self.directory, **safe_options)
            model, loading_info = transformers.AutoModelForDepthEstimation.from_pretrained(
                self.directory, dtype=torch.float32, output_loading_info=True, **safe_options, **overrides
            )
        # The first fusion layer has no skip connection, and published files omit its unused weights.
        if missing_keys := sorted(key for key in loading_info["missing_keys"] if "layers.0.residual_layer1" not in key):
            raise PluginError(
                f"{self.directory} lacks the weights {format_truncated_list(missing_keys, 3)}. Pass a trained depth "
                "model."
            )
        self.model = replace_linears_with_convolutions(model).to(device).eval().requires_grad_(False)

    def __call__(self, images: Images) -> Tensor:
        # One image per call, since ZoeDepth selects its indoor or outdoor head once per batch.
        return torch.cat([self._predict_image(*frame) for frame in zip(images.rgb, images.intrinsics, strict=True)])

    def _preprocess_image(self, rgb: Tensor) -> Tensor:
        """Return the model's input, (1, 3, h, w), for `rgb`, (3, H, W) in [0, 1]."""
        processor, overrides = self.processor, dict[str, Any]()
        if self.revision == SHORT_SIDE_REVISION and getattr(processor, "keep_aspect_ratio", False):
            short_side = min(processor.size["height"], processor.size["width"])
            size = compute_short_side_size(rgb.shape[1:], short_side, processor.ensure_multiple_of)
            overrides = {"size": size, "keep_aspect_ratio": False}
        return processor(images=255 * rgb, input_data_format="channels_first", **overrides)["pixel_values"][0][None]

    def _predict_image(self, rgb: Tensor, intrinsics: Tensor) -> Tensor:
        """Return the cue, (1, 1, H, W), for `rgb`, (3, H, W), and `intrinsics`, (4,)."""
        size, pixels = (rgb.shape[1], rgb.shape[2]), self._preprocess_image(rgb)
        with _run_all_heads(self.model) if torch.compiler.is_exporting() else nullcontext():
            value = self._resize_output(self.model(pixel_values=pixels), pixels, size)
        if self.family == "depth_pro":  # it outputs inverse depth for a focal length equal to the image width
            value = 1 / (value * size[1] / intrinsics[0]).clamp(min=1 / PRIOR_SKY_DEPTH)
        if self.cue.prior == "metres":
            return value.clamp(0, PRIOR_SKY_DEPTH)
        return value / value.abs().max().clamp(min=1e-20)

    def _resize_output(self, output: Any, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        """Return the model's `output` for the input `pixels` as (1, 1, *size), without the processor's padding."""
        if self.family == "zoedepth":
            return self.processor.post_process_depth_estimation(output, [size])[0]["predicted_depth"][None, None]
        value = output.predicted_depth[:, None]
        if self.family == "dpt" and self.processor.do_pad and not self.processor.do_resize:
            top, left = (math.floor((padded - side) / 2) for padded, side in zip(pixels.shape[2:], size, strict=True))
            value = F.interpolate(value, pixels.shape[2:], mode="bilinear")
            value = value[..., top : top + size[0], left : left + size[1]]
        return F.interpolate(value, size, mode="bilinear")  # bicubic would overshoot at every depth edge
