"""Extraction speed compared with plain loops, and the accuracy lost by quantizing cues."""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest.mock import patch

import cv2
import torch
from torch import Tensor

import thirdeye
from frames import BenchmarkData
from measure import DEVICE, IS_CUDA, measure_seconds, print_heading, print_row
from reading import save_npz
from thirdeye.common.geometry.tensors import resample_maps
from thirdeye.fusion.data.loader import iterate_eval_batches
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.training.losses import compute_validation_metrics
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.cache.manifest import CueVersion
from thirdeye.pipeline.cache.reader import Batch, Reader
from thirdeye.pipeline.extraction.inference import get_inference_engine
from thirdeye.specialists.core.cues import get_variance_key
from thirdeye.specialists.dinov2.backbone import force_float32_backbones
from thirdeye.specialists.dinov2.specialist import Dinov2
from thirdeye.specialists.published.hed import HedNetwork
from thirdeye.specialists.published.horizonnet import PANORAMA_SIZE, HorizonNetwork
from thirdeye.specialists.published.sdps import SdpsNetwork

CPU_PIXEL_BUDGET = 16 * 352 * 1216  # about a minute of extraction on two cores
HOST_FRAME_COUNT = 480


def load_live_specialists(versions: Iterable[CueVersion], size: tuple[int, int]) -> Callable[[Tensor, Tensor], Batch]:
    """Return a function from images of `size` and their intrinsics to the unquantized cues of `versions`.

    The specialists share one pass of their backbone.
    """
    engine = get_inference_engine()
    specialists = {version.cue.name: engine.get_specialist(version, size, DEVICE).specialist for version in versions}

    @torch.no_grad()
    def compute_cues(rgb: Tensor, intrinsics: Tensor) -> Batch:
        images, cues = thirdeye.Images(rgb, intrinsics), {}
        for name, specialist in specialists.items():
            cues[name], cues[get_variance_key(name)] = specialist(images)
        return cues

    return compute_cues


def build_paper_networks() -> Callable[[Tensor], Batch]:
    """Return a function that runs HED, SDPS-Net and HorizonNet once each, with random weights and no variance pass."""
    hed, sdps, horizonnet = (
        network.to(DEVICE, memory_format=torch.channels_last).eval()
        for network in (HedNetwork(False), SdpsNetwork(), HorizonNetwork("resnet50", True))
    )
    torch.nn.init.zeros_(hed.norm)

    @torch.inference_mode()
    def compute_cues(rgb: Tensor) -> Batch:
        with torch.autocast("cuda", enabled=IS_CUDA):
            normals = sdps(rgb[:, None], rgb.new_ones(rgb.shape[2:]))[0]
            return {
                "edges": hed(rgb)[0],
                "normals": normals,
                "layout": horizonnet(resample_maps(rgb, PANORAMA_SIZE))[0][:, :, None],
            }

    return compute_cues


def benchmark_extraction(data: BenchmarkData) -> None:
    """Time the extraction of one view of `data`, and the baselines.

    No timing includes loading the networks. Only ThirdEye's includes hashing, starting Dask and storing depth.
    """
    engine, size, source = get_inference_engine(), data.size, data.source_cache
    frame_count = max(data.frame_counts) if IS_CUDA else CPU_PIXEL_BUDGET // (size[0] * size[1])
    root = data.write_image_dataset(frame_count)
    batch_size = min(engine.get_batch_size(size, DEVICE), source.manifest.shard_frames)
    run_specialists = load_live_specialists(source.manifest.versions.values(), size)
    compute_paper_cues = build_paper_networks()
    intrinsics = torch.tensor([source.rows[0].intrinsics] * batch_size, device=DEVICE)

    def compute_default_cues(rgb: Tensor) -> Batch:
        return run_specialists(rgb, intrinsics)

    def decode_batch() -> Tensor:
        paths = (root / f"images/{index % frame_count}.png" for index in range(batch_size))
        rgb = torch.stack([torch.from_numpy(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)) for path in paths])
        return rgb.to(DEVICE).permute(0, 3, 1, 2) / 255

    def extract_batch_to_npz(compute_cues: Callable[[Tensor], Batch]) -> None:
        cues = compute_cues(decode_batch())
        for index in range(batch_size):
            save_npz(root / f"{index}.npz", {key: value[index] for key, value in cues.items()})

    rgb = decode_batch()
    baselines = {
        "the bare forward pass": lambda: compute_default_cues(rgb),
        "the same, with the backbone in float32": force_float32_backbones()(lambda: compute_default_cues(rgb)),
        "the same specialists, looped to .npz": lambda: extract_batch_to_npz(compute_default_cues),
        "the paper's three networks, looped to .npz": lambda: extract_batch_to_npz(compute_paper_cues),
    }

    def measure_baselines() -> dict[str, float]:
        """Return seconds per frame. They run on ThirdEye's device thread, since a second torch thread slows both."""
        return {
            label: engine.device_thread.submit(measure_seconds, baseline).result() / batch_size
            for label, baseline in baselines.items()
        }

    measure_baselines()  # warm-up: the first call loads the float32 backbone, and selects a GPU's kernels
    trials = [measure_baselines()]
    options = {"size": size, "mirror": False, "depth_scale": 256}
    total_seconds = measure_seconds(lambda: thirdeye.extract("folder", root, data.directory / "timed.zarr", **options))
    trials += [measure_baselines(), measure_baselines()]
    frame_milliseconds = 1000 * total_seconds / frame_count
    print_heading(f"Extraction of one view of {frame_count:,} frames of {data.size_label}")
    print_row("ThirdEye", frame_count / total_seconds, "frames/s")
    print_row("ThirdEye", frame_milliseconds, "ms/frame")
    for label in baselines:
        print_row(label, 1000 * statistics.median(trial[label] for trial in trials), "ms/frame", frame_milliseconds)


def benchmark_host_cost(data: BenchmarkData) -> None:
    """Time the host's work in extracting `data`: hashing, decoding, compressing and writing.

    This bounds the throughput on a GPU. The specialists are replaced by stored cues.
    """
    if data.samples and data.shape == "kitti":
        dataset, root, options = "kitti", data.write_kitti_drive(HOST_FRAME_COUNT), {}
    else:
        dataset, root, options = (
            "folder",
            data.write_image_dataset(HOST_FRAME_COUNT),
            {"size": data.size, "depth_scale": 256},
        )
    frame = {key: value.to(DEVICE) for key, value in thirdeye.CueDataset(data.source_cache.store.location)[0].items()}
    device_thread = get_inference_engine().device_thread

    def replay_stored_cue(specialist: Dinov2, images: thirdeye.Images) -> tuple[Tensor, ...]:
        keys = specialist.cue.name, get_variance_key(specialist.cue.name)
        return tuple(frame[key].expand(len(images.rgb), -1, -1, -1) for key in keys)

    def read_host_cpu_time() -> float:
        """Exclude the device thread, which on a CPU with one torch thread does exactly the work of a GPU."""
        device_seconds = 0 if IS_CUDA else device_thread.submit(time.thread_time).result()
        return time.process_time() - device_seconds

    thread_count = torch.get_num_threads()
    device_thread.submit(torch.set_num_threads, 1).result()
    with patch.object(Dinov2, "__call__", replay_stored_cue):
        start_time = read_host_cpu_time()
        thirdeye.extract(dataset, root, data.directory / "host.zarr", mirror=False, **options)
        cpu_seconds = read_host_cpu_time() - start_time
    device_thread.submit(torch.set_num_threads, thread_count).result()
    print_heading(f"Host cost of extraction, on {HOST_FRAME_COUNT} frames of {data.size_label}")
    print_row("ThirdEye", 1000 * cpu_seconds / HOST_FRAME_COUNT, "CPU ms/frame")


@torch.no_grad()
def benchmark_quantization(run_directory: Path) -> None:
    """Compare the validation AbsRel of the run in `run_directory` on cached cues and on unquantized cues."""
    run = Run(run_directory)
    record, network = run.read_record(), run.load_network(DEVICE)
    cache = Cache.open(record.cache)
    rows, compute_cues = cache.list_frames("val"), load_live_specialists(record.cues.values(), record.size)
    cached_errors, live_errors = [], []
    for batch in iterate_eval_batches(Reader(cache, rows, record.fingerprints), rows, DEVICE, 4):
        live_batch = batch | compute_cues(batch["image"], batch["intrinsics"])
        cached_errors += compute_validation_metrics(network(batch), batch)[:, 0].tolist()
        live_errors += compute_validation_metrics(network(live_batch), batch)[:, 0].tolist()
    print_heading(f"Quantization, on the {len(rows)} validation frames of {run_directory}")
    print_row("cues from the cache", statistics.fmean(cached_errors), "AbsRel")
    print_row("cues computed live, as floats", statistics.fmean(live_errors), "AbsRel")
