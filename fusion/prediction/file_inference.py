"""`thirdeye predict`: from input files to output files. A failed input is reported, and the others continue."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...common.atomic_io import create_output_directory, require_replaceable
from ...common.errors import (
    ConfigurationError,
    DiskFullError,
    ThirdEyeError,
    translate_disk_full_errors,
    translate_memory_errors,
)
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics, Size, check_focal
from ...common.progress import log
from ...pipeline.calibration.files import CameraLike, resolve_calibration
from ...pipeline.media.depth import convert_to_units_per_metre
from ...pipeline.media.images import get_upright_size, open_image, read_exif_focal, read_image_size
from ...pipeline.reading_rules import DatasetOptions
from ...pipeline.recordings.ros.storage import require_rosbags
from .batching import group_into_batches, prefetch_batches
from .camera_checks import ImageSizeGuard
from .formats import BAG_FORMAT, FORMATS
from .inputs import group_sequences, list_sources
from .onnx_model import OnnxDepthModel, is_onnx_file
from .output_names import Job, assign_output_prefixes
from .output_writer import RANGE_SAMPLE_COUNT, OutputWriter, run_pipelined
from .outputs import Metadata, list_target_files
from .predictor import Model, SourcePredictor
from .preprocessing import PreparedImage
from .result import Prediction
from .settings import MAX_PNG16_VALUE, OutputOptions, select_units_per_metre
from .sources import Source
from .sparse_depth_files import SparseDepthOptions
from .sparse_depth_pairing import attach_sparse_maps
from .streams import InputOptions, open_stream
from .submission import KITTI_FORMAT, KittiSubmission


def predict_files(
    inputs: Sequence[Path],
    out: Path,
    run: Path | None,
    formats: Sequence[str],
    focal: float | None,
    depth_scale: float | None = None,
    intrinsics: Sequence[float] | None = None,
    camera: CameraLike | None = None,
    prior: str | None = None,
    device: str | None = None,
    options: OutputOptions | None = None,
    keep_bars: bool = False,
    seconds: float | None = None,
    size: Size | None = None,
    sparse_depth: SparseDepthOptions | None = None,
    image_topic: str | None = None,
    max_offset: float | None = None,
) -> Iterator[Metadata]:
    """Predict depth for `inputs` and write it to `out`.

    Args:
        inputs: Photos, videos, bags, directories and camera indices.
        out: The output directory.
        run: A run directory, an ONNX file from `export`, or None for the pretrained model.
        formats: Names of output formats.
        focal: The focal length in pixels of the inputs.
        depth_scale: Units per metre in png16. By default the finest standard unit that fits the model. It is also
            the unit of `sparse_depth` if png16 is not written, or if nothing else states the unit of its integers.
        intrinsics: fx, fy, cx, cy in pixels of the inputs, instead of `focal`.
        camera: A calibration or its file, instead of `focal`.
        prior: A depth model that supplies fine detail instead of the run's prior.
        device: The device. By default a GPU, if there is one.
        options: Options for visualizations and point clouds.
        keep_bars: Whether to treat a letterbox as part of the scene.
        seconds: The duration of a camera recording. By default until Ctrl-C.
        size: (height, width) of a second forward pass, which supplies fine detail.
        sparse_depth: Range measurements to fuse with each prediction.
        image_topic: The image topic of each bag. By default its only color topic, or the left one of a stereo pair.
        max_offset: The maximum seconds between an image and its sparse depth.

    Yields:
        The metadata of each input once it is written, or its "source" and "error".

    Raises:
        ConfigurationError: A parameter is invalid, or a camera without a size is applied to several image sizes.
        DataError: There is no input, or an image has no map in `sparse_depth`.
        OutputError: An output would replace a file that ThirdEye did not write.
        DiskFullError: The disk is full.
    """
    available_formats = [*FORMATS, BAG_FORMAT, KITTI_FORMAT]
    if unknown_formats := [name for name in formats if name not in available_formats]:
        raise ConfigurationError(f"`formats` must be among {', '.join(available_formats)}, got {unknown_formats[0]!r}.")
    if BAG_FORMAT in formats:
        require_rosbags("`formats='bag'` writes a ROS bag")
    for name, value in {"depth_scale": depth_scale, "max_offset": max_offset}.items():
        if value is not None and not 0 < value < math.inf:
            raise ConfigurationError(f"`{name}` must be positive, got {value:g}.")
    check_focal(focal, (1, 1))  # an invalid focal length is reported once, not once per file
    calibration = resolve_calibration(focal, intrinsics, camera)
    if sparse_depth and not sparse_depth.scale and "png16" not in formats:
        sparse_depth = replace(sparse_depth, scale=depth_scale)
    input_options = InputOptions(focal, calibration, seconds, image_topic, max_offset, sparse_depth)
    sources = _prepare_sources(inputs, input_options, depth_scale)
    if BAG_FORMAT in formats:
        sources = group_sequences(sources, inputs)
    jobs = assign_output_prefixes(sources, out)
    submission = KittiSubmission(out, sources) if KITTI_FORMAT in formats else None
    formats = [name for name in dict.fromkeys(formats) if name != KITTI_FORMAT]
    require_replaceable(path for job in jobs for path in list_target_files(job.source, job.prefix, formats))

    options = options or OutputOptions()
    model = load_model(run, sources, device, calibration, prior, keep_bars, size)
    if isinstance(model, OnnxDepthModel):
        model.require_support(formats, options.all_points, sparse_depth is not None)
        model_hash = model.metadata.model_hash
    else:
        model_hash = model.run.compute_weights_hash() + model.end_to_end.prior_hash
    predictor = SourcePredictor(model, input_options)
    if depth_scale:
        units_per_metre = convert_to_units_per_metre(depth_scale)
    else:
        max_depth = max(_compute_png16_max_depth(predictor, source, "png16" in formats) for source in sources)
        units_per_metre = select_units_per_metre(max_depth)
    if "png16" in formats:
        max_depth = MAX_PNG16_VALUE / units_per_metre
        log.info(f"png16 stores {units_per_metre:g} units per metre, and 0 beyond {max_depth:.4g} m.")
    writer = OutputWriter(predictor, model_hash, formats, units_per_metre, options, submission)
    create_output_directory(out)
    archive_hash = f"{model_hash}+sparse" if sparse_depth else model_hash  # a submission must not mix the two
    with submission.open_archive(archive_hash) if submission else nullcontext():
        yield from run_pipelined(_iterate_write_tasks(writer, jobs))


def load_model(
    run: Path | None,
    sources: Sequence[Source],
    device: str | None,
    calibration: Calibration | None,
    prior: str | None,
    keep_bars: bool,
    size: Size | None,
) -> Model:
    """Load `run` for `sources`. `device`, `calibration`, `prior`, `keep_bars` and `size` are as for `thirdeye.load`."""
    if run and is_onnx_file(run):
        if prior or size:
            option = f"`prior={prior!r}`" if prior else "`size`"
            raise ConfigurationError(f"{option} cannot change the exported file {run}. Omit it, or use the file's run.")
        image_count = math.inf if any(source.is_stream for source in sources) else len(sources)
        return OnnxDepthModel(Path(run), device, calibration, keep_bars, image_count)
    from .depth_model import load  # imports torch, which an ONNX file does not need

    return load(run, device, camera=calibration, prior=prior, keep_bars=keep_bars, size=size)


def _prepare_sources(inputs: Sequence[Path], options: InputOptions, depth_scale: float | None) -> list[Source]:
    """List the sources with their calibration and sparse depth, and check that `options` apply to them."""
    # Any value of `intrinsics` stops the recording readers from reading their own calibration.
    user_intrinsics = Intrinsics(1, 1, 0, 0) if options.focal or options.calibration else None
    sources = list_sources(inputs, DatasetOptions(intrinsics=user_intrinsics, max_offset=options.max_offset))
    kinds = {source.kind for source in sources}
    if (seconds := options.seconds) is not None and not (0 < seconds < math.inf and "camera" in kinds):
        raise ConfigurationError(f"`seconds` must be positive and needs a camera input such as 0, got {seconds}.")
    if options.image_topic and "bag" not in kinds:
        raise ConfigurationError(f"`image_topic={options.image_topic!r}` has no effect: no input is a bag. Omit it.")
    if options.max_offset and not options.sparse_depth:
        raise ConfigurationError(f"`max_offset={options.max_offset:g}` has no effect without `sparse_depth`. Omit it.")
    if options.sparse_depth:
        sources = attach_sparse_maps(sources, options.sparse_depth, depth_scale)
    size_guard = ImageSizeGuard(options.focal, options.calibration)
    if size_guard.is_active and len(sources) > 1:
        for source in sources:
            if size := _read_source_size(source, options):
                size_guard.check_size(source.path, size)
    return sources


def _read_source_size(source: Source, options: InputOptions) -> Size | None:
    """Return the displayed size of `source`, or None if it is unreadable, which is reported when it is processed."""
    with suppress(ThirdEyeError), translate_memory_errors(source.path):
        if not source.is_stream:
            return read_image_size(source.path)
        with open_stream(source, options) as stream:
            return next(stream.sample_frames(1)).video_frame.rgb.shape[:2]
    return None


def _compute_png16_max_depth(predictor: SourcePredictor, source: Source, decode: bool) -> float:
    """Return the depth in metres that png16 must represent for `source`, or 1 if it is unreadable.

    Without `decode`, only a photo's header or a video's first frame is read. A header does not reveal a letterbox.
    """
    model, focal = predictor.model, predictor.options.focal
    compute_max_depth = (
        model if isinstance(model, OnnxDepthModel) else model.prediction_builder
    ).compute_png16_max_depth
    with suppress(ThirdEyeError), translate_memory_errors(source.path):  # reported when the source is processed
        if source.is_stream:
            if source.kind == "bag" and not decode:  # opening it takes a pass over all of its messages
                return 1
            with open_stream(source, predictor.options) as stream:
                images = list(map(predictor.prepare_frame, stream.sample_frames(RANGE_SAMPLE_COUNT if decode else 1)))
        elif decode:
            images = [predictor.prepare_photo(source)]
        else:
            preprocessor = predictor.bind_calibration(source.calibration).preprocessor
            with open_image(source.path) as header:
                size, exif_focal = get_upright_size(header), read_exif_focal(header)
            return compute_max_depth(preprocessor.select_geometry(size, focal, exif_focal, path=source.path)[0])
        point_depths = [float(image.sparse_points[:, 2].max()) for image in images if image.sparse_points is not None]
        return max([*point_depths, *(compute_max_depth(image.geometry) for image in images)])
    return 1


def _capture_failure[T](source: Path, function: Callable[[], T]) -> T | Metadata:
    """Return `function()`, or the error result for `source`. DiskFullError propagates, since it affects all sources."""
    try:
        with translate_memory_errors(source), translate_disk_full_errors():
            return function()
    except DiskFullError:
        raise
    except ThirdEyeError as error:
        return {"source": str(source), "error": str(error) if str(source) in str(error) else f"{source}: {error}"}


def _iterate_write_tasks(writer: OutputWriter, jobs: Sequence[Job]) -> Iterator[Callable[[], Metadata]]:
    """Run the network, and yield the remaining work of each job: for a photo, writing its files."""
    predictor, model = writer.predictor, writer.predictor.model

    def prepare_job(job: Job) -> PreparedImage | Metadata | None:
        """Return the prepared photo, its error result, or None for a stream."""
        if job.source.is_stream:
            return None
        return _capture_failure(job.source.path, partial(predictor.prepare_photo, job.source))

    def predict_photo(image: PreparedImage) -> Prediction:
        return model.predict_batch([image])[0]

    remaining_jobs = iter(jobs)
    for batch in prefetch_batches(group_into_batches(map(prepare_job, jobs), model.device)):
        for result, job in zip(_try_predict_batch(model, batch), remaining_jobs, strict=False):
            if isinstance(result, PreparedImage):
                result = _capture_failure(job.source.path, partial(predict_photo, result))
            if isinstance(result, Prediction):
                yield partial(_capture_failure, job.source.path, partial(writer.write_photo, job, result))
            else:
                metadata = result or _capture_failure(job.source.path, partial(writer.write_stream, job))
                yield metadata.copy  # a task with no remaining work


def _try_predict_batch(model: Model, batch: list[Any]) -> list[Any]:
    """Return the predictions for `batch`, or `batch` on failure, so that its photos are retried individually."""
    with suppress(ThirdEyeError), translate_memory_errors("a batch"):
        return model.predict_batch(batch) if len(batch) > 1 else batch
    return batch
