"""Procedural scenes, ray-traced with exact ground truth. See docs/scenes.md."""

from ...common.geometry.images import Intrinsics
from .camera import BASELINE, Camera
from .classes import CLASS_NAMES, OBJECT_NAMES
from .kinds import KINDS, build_scene, intrinsics
from .scene import Scene
from .tracing import SKY_DEPTH
from .view import View, render

REVISION = "2"  # Part of each cached frame's digest. Increment it whenever the same arguments render different pixels.
