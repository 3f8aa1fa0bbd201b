"""Write the outputs of one photo or stream."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...common.atomic_io import hash_file, open_output, resolve_path, write_output
from ...common.errors import ResourceError, format_count
from ...common.hashing import compute_digest
from ...common.progress import create_progress_bar, log
from ...pipeline.media.files import translate_read_errors
from ...pipeline.media.video import open_video_writer
from ...pipeline.media.webcam import CameraDisconnectedError
from .formats import BAG_FORMAT, FORMATS, VIDEO_FORMATS
from .output_names import Job, claim_output_prefix
from .outputs import Metadata, get_bag_path, remove_stale_outputs, select_frame_formats, write_metadata
from .predictor import SourcePredictor
from .result import Prediction
from .settings import OutputOptions, OutputSettings
from .sources import Source
from .streams import FrameStream, StreamFrame, open_stream
from .submission import KittiSubmission

RANGE_SAMPLE_COUNT = 3  # frames from which a stream's color range is chosen

type FrameWriter = Callable[[StreamFrame, Prediction], None]


def run_pipelined[T](tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Yield the results of `tasks`, running each on another thread while the next is being produced."""
    with ThreadPoolExecutor(1) as executor:
        pending: list[Future[T]] = []
        for task in tasks:
            yield from (future.result() for future in pending)
            pending = [executor.submit(task)]
        yield from (future.result() for future in pending)


def _write_maps(prefix: Path, prediction: Prediction, settings: OutputSettings, formats: Sequence[str]) -> None:
    for suffix, encode in map(FORMATS.__getitem__, formats):
        write_output(Path(f"{prefix}{suffix}"), encode(prediction, settings))


def _count_points(prediction: Prediction) -> int:
    return 0 if prediction.sparse_points is None else len(prediction.sparse_points)


def _report_incomplete_frames(stream: FrameStream, point_counts: Sequence[int] | None) -> None:
    if failures := stream.failures:
        log.warning(
            f"Skipped {format_count(len(failures), 'corrupt frame')} of {stream.source.path}, first at index "
            f"{min(failures)}: {failures[min(failures)]}."
        )
    if point_counts and (empty_count := point_counts.count(0)):
        log.warning(
            f"{empty_count:,} of {format_count(len(point_counts))} of {stream.source.path} have no sparse depth: no "
            "measurement is near in time, or no point is in view. They are predicted from the image alone."
        )


@dataclass
class OutputWriter:
    """Writes outputs with the model and settings of one `predict_files` call.

    Attributes:
        predictor: The model and its input options, which `write_stream` runs.
        model_hash: The identity of its weights and prior.
        formats: The names of the output formats, without "kitti".
        units_per_metre: The scale of png16.
        options: Options for visualizations and point clouds.
        submission: The open archive for the "kitti" format, if that is requested.
    """

    predictor: SourcePredictor
    model_hash: str
    formats: Sequence[str]
    units_per_metre: float
    options: OutputOptions
    submission: KittiSubmission | None

    def write_photo(self, job: Job, prediction: Prediction) -> Metadata:
        """Write `prediction` for the photo of `job`, and return its metadata."""
        with claim_output_prefix(job, self.formats) as prefix:
            files = [f"{prefix}{FORMATS[format_name].suffix}" for format_name in self.formats]
            files += [str(self.submission.path)] if self.submission else []
            metadata: Metadata = {"files": files}
            if self.predictor.options.sparse_depth:
                metadata["sparse_point_count"] = _count_points(prediction)
            is_calibrated = job.source.calibration is not None
            settings, metadata = self._initialize_outputs(job.source, prefix, [prediction], is_calibrated, metadata)
            _write_maps(prefix, prediction, settings, self.formats)
        if self.submission:
            self.submission.add_depth(job.source.path, metadata["source_hash"], prediction.depth)
        return metadata

    def write_stream(self, job: Job) -> Metadata:
        """Predict and write each frame of the stream of `job`, and return its metadata."""
        with (
            open_stream(job.source, self.predictor.options) as stream,
            claim_output_prefix(job._replace(source=stream.source), self.formats) as prefix,
        ):
            return self._write_frames(stream, prefix)

    def _identify_source(self, source: Source) -> Metadata:
        """Return the metadata that identifies `source` and its sparse depth."""
        options, path = self.predictor.options, source.path
        with translate_read_errors(path, "an input"):
            name = f"camera {path}" if source.kind == "camera" else str(resolve_path(path))
            metadata: Metadata = {"source": name, "source_hash": source.compute_hash()}
            if source.image_topic:
                metadata["image_topic"] = source.image_topic
            if sparse_depth := options.sparse_depth:
                maps = [sparse_map for item in (source, *source.photos) for sparse_map in item.sparse_maps]
                map_ids = [(hash_file(sparse_map.path), sparse_map.options.depth_scale) for sparse_map in maps]
                origin = str(maps[0].path) if len(maps) == 1 else sparse_depth.source
                settings = sparse_depth.scale, sparse_depth.std, sparse_depth.orientation, options.max_offset
                metadata |= {"sparse_depth": origin, "sparse_depth_hash": compute_digest(map_ids or origin, settings)}
        return metadata

    def _initialize_outputs(
        self, source: Source, prefix: Path, samples: Sequence[Prediction], is_calibrated: bool, extra_metadata: Metadata
    ) -> tuple[OutputSettings, Metadata]:
        """Write the metadata before any map, so that the two agree even after an interruption."""
        settings = self.options.build_settings(
            [sample.log_depth_without_sky for sample in samples], self.units_per_metre
        )
        prediction = samples[0]
        options = self.predictor.options
        uses_recording_camera = is_calibrated and not (options.focal or options.calibration)
        metadata = self._identify_source(source)
        metadata |= {
            "model_hash": self.model_hash,
            "size": prediction.rgb.shape[:2],
            "picture": prediction.content_box,
            "metric": prediction.metric,
            "focal": prediction.intrinsics.fx,
            "focal_source": "recording" if uses_recording_camera else prediction.focal_source,
            "intrinsics": prediction.intrinsics._asdict(),
            "distortion": list(prediction.calibration.distortion),
            "fisheye": prediction.calibration.fisheye,
            "png16_units_per_metre": self.units_per_metre,
            "colormap": self.options.colormap,
            "color_range": [settings.color_scale.low, settings.color_scale.high],
            "gray_range": list(settings.gray_range),
        }
        metadata = remove_stale_outputs(prefix, metadata | extra_metadata, self.formats)
        write_metadata(prefix, metadata)
        return settings, metadata

    @contextmanager
    def _open_video(
        self, prefix: Path, format_name: str, sample: Prediction, settings: OutputSettings, rate: float
    ) -> Iterator[FrameWriter]:
        suffix, render = VIDEO_FORMATS[format_name]
        size = render(sample, settings.color_scale).shape[:2]
        with open_output(Path(f"{prefix}{suffix}")) as file, open_video_writer(file, size, rate) as add_frame:
            yield lambda frame, prediction: add_frame(
                frame.video_frame._replace(rgb=render(prediction, settings.color_scale))
            )

    @contextmanager
    def _open_bag(self, path: Path) -> Iterator[FrameWriter]:
        from ...pipeline.recordings.ros.depth_writer import open_depth_bag  # imported lazily: rosbags is optional

        def write_frame(frame: StreamFrame, prediction: Prediction) -> None:
            depth = prediction.depth
            if not self.options.all_points:
                depth = np.where(prediction.sky, np.float32("inf"), depth)
            writer.write_depth(depth, prediction.calibration, frame.time, frame.camera)

        with open_depth_bag(path) as writer:
            yield write_frame

    def _write_frames(self, stream: FrameStream, prefix: Path) -> Metadata:
        source, is_live = stream.source, stream.source.kind == "camera"
        frame_formats = select_frame_formats(self.formats)
        video_formats = [format_name for format_name in self.formats if format_name in VIDEO_FORMATS]
        bag_paths = [get_bag_path(source, prefix)] if BAG_FORMAT in self.formats else []
        files = [str(prefix)] if frame_formats else []
        files += [f"{prefix}{VIDEO_FORMATS[name].suffix}" for name in video_formats] + list(map(str, bag_paths))
        sample_frames = list(stream.sample_frames(RANGE_SAMPLE_COUNT))
        samples = list(map(self.predictor.predict_frame, sample_frames))
        samples.sort(key=lambda sample: math.prod(sample.content_box[2:]))  # a dark frame may not reveal its letterbox
        is_calibrated = any(frame.calibration for frame in sample_frames)
        settings, metadata = self._initialize_outputs(
            source, prefix, samples, is_calibrated, {"files": files, "frames_a_second": stream.rate}
        )
        times: list[float] = []
        stamps: list[int] = []
        point_counts: list[int] = []
        interruption = None
        with ExitStack() as stack, create_progress_bar(prefix.name, stream.frame_count) as progress_bar:
            outputs = [self._open_video(prefix, name, samples[0], settings, stream.rate) for name in video_formats]
            frame_writers = list(map(stack.enter_context, [*outputs, *map(self._open_bag, bag_paths)]))

            def write_frame(frame: StreamFrame, prediction: Prediction) -> None:
                _write_maps(prefix / f"{len(times):06d}", prediction, settings, frame_formats)
                for frame_writer in frame_writers:
                    frame_writer(frame, prediction)
                times.append(round(frame.video_frame.time, 6))
                stamps.append(frame.time.stamp)
                point_counts.append(_count_points(prediction))

            if is_live and not self.predictor.options.seconds:
                log.info(f"Recording from camera {source.path}. Press Ctrl-C to stop.")
            results = self.predictor.predict_stream(stream, samples[0], is_live)
            try:
                for _ in run_pipelined(partial(write_frame, *result) for result in results):
                    progress_bar.update()
            except (KeyboardInterrupt, CameraDisconnectedError) as error:
                if not (is_live and times):
                    raise
                interruption = error  # a recording cannot be repeated, so its files are finalized
        metadata |= {"frames": len(times), "times": times}
        if source.kind in ("bag", "sequence"):
            metadata |= {"stamps": stamps, "skipped_frames": sorted(stream.failures)}
        if self.predictor.options.sparse_depth:
            metadata["sparse_point_counts"] = point_counts
        write_metadata(prefix, metadata)
        _report_incomplete_frames(stream, metadata.get("sparse_point_counts"))
        if isinstance(interruption, CameraDisconnectedError):
            raise ResourceError(f"{interruption} Saved {format_count(len(times))} to {', '.join(files)}.")
        return metadata
