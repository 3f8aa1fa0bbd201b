"""The import of the optional ONNX Runtime."""

from types import ModuleType

from .errors import ResourceError


def import_onnxruntime(needed_by: object) -> ModuleType:
    """Return the onnxruntime module with telemetry off, or raise a ResourceError that names `needed_by`."""
    try:
        import onnxruntime
    except ImportError as error:
        raise ResourceError(f"{needed_by} needs onnxruntime. Run: pip install onnxruntime") from error
    onnxruntime.disable_telemetry_events()  # for a program that loaded it before ThirdEye set ORT_DISABLE_TELEMETRY
    return onnxruntime
