"""Writers and readers of small ROS bags."""

import io
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from thirdeye.pipeline import rendering
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.registry import read_dataset
from thirdeye.pipeline.recordings.bag import find_bags, read_bag

RENDER_SIZE = 120, 160
SIZE, INTRINSICS = (48, 64), (50, 50, 31.5, 23.5)
IDENTITY = np.eye(3)
BASE_FROM_OPTICAL = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # a robot's axes are x forward, y left, z up
COLOR_TOPIC, DEPTH_TOPIC = "/cam/color/image_raw", "/cam/aligned_depth_to_color/image_raw"
GRAY_IMAGE, WALL_MILLIMETRES = np.full((*SIZE, 3), 128, "u1"), np.full(SIZE, 2000, "u2")


@cache
def load_typestore(is_ros1):
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    if is_ros1:
        typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return typestore


class MessageFactory:
    def __init__(self, is_ros1=False):
        self.is_ros1, self.typestore = is_ros1, load_typestore(is_ros1)

    def build(self, message_type, *fields):
        return self.typestore.types[message_type.replace("/", "/msg/")](*fields)

    def build_header(self, frame_id, time):
        stamp = self.build("builtin_interfaces/Time", *divmod(round((100 + time) * 1e9), 10**9))
        return self.build("std_msgs/Header", *[0] * self.is_ros1, stamp, frame_id)

    def build_image(self, pixels, encoding, frame_id="", time=0, is_bigendian=False):
        """Rows are padded by 4 bytes."""
        pixels = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">" if is_bigendian else "<"))
        rows = np.pad(pixels.view("u1").reshape(len(pixels), -1), ((0, 0), (0, 4)))
        fields = *pixels.shape[:2], encoding, int(is_bigendian), rows.shape[1], rows.ravel()
        return self.build("sensor_msgs/Image", self.build_header(frame_id, time), *fields)

    def build_transform(self, rotation, position):
        quaternion = self.build("geometry_msgs/Quaternion", *Rotation.from_matrix(rotation).as_quat())
        return self.build("geometry_msgs/Transform", self.build("geometry_msgs/Vector3", *position), quaternion)


class BagWriter(MessageFactory):
    """Writes ROS 1 if `path` ends in .bag, and otherwise a ROS 2 directory."""

    def __init__(self, path, storage="MCAP", compression=None):
        super().__init__(path.endswith(".bag"))
        Path(path).parent.mkdir(exist_ok=True)
        if self.is_ros1:
            self.writer = rosbag1.Writer(path)
        else:
            self.writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
        if compression:
            self.writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
        self.connections = {}

    def __enter__(self):
        self.writer.open()
        return self

    def __exit__(self, *_):
        self.writer.close()

    def write_message(self, topic, time, message):
        message_type = message.__msgtype__
        if topic not in self.connections:
            self.connections[topic] = self.writer.add_connection(topic, message_type, typestore=self.typestore)
        serialize = self.typestore.serialize_ros1 if self.is_ros1 else self.typestore.serialize_cdr
        self.writer.write(self.connections[topic], round((100 + time) * 1e9), serialize(message, message_type))

    def write_image(self, topic, frame_id, pixels, encoding, time=0, stamp=None):
        self.write_message(topic, time, self.build_image(pixels, encoding, frame_id, time if stamp is None else stamp))

    def write_compressed(self, topic, frame_id, pixels, format, time=0, prefix=b"", codec="png"):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), codec)
        fields = self.build_header(frame_id, time), format, np.frombuffer(prefix + buffer.getvalue(), "u1")
        self.write_message(topic, time, self.build("sensor_msgs/CompressedImage", *fields))

    def write_info(
        self,
        topic,
        frame_id,
        intrinsics=INTRINSICS,
        size=SIZE,
        baseline=0,
        model="plumb_bob",
        k1=0,
        binning=0,
        roi=(0, 0, 0, 0),
        time=0,
        rotation=IDENTITY,
    ):
        fx, fy, cx, cy = intrinsics
        k = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float)
        p = np.column_stack([k, [-fx * baseline, 0, 0]])
        matrices = np.array([k1, 0, 0, 0, 0], float), k.ravel(), rotation.ravel(), p.ravel()
        fields = *size, model, *matrices, binning, binning, self.build("sensor_msgs/RegionOfInterest", *roi, False)
        header = self.build_header(frame_id, time)
        self.write_message(topic, time, self.build("sensor_msgs/CameraInfo", header, *fields))

    def write_transform(self, parent, child, position, rotation=IDENTITY, topic="/tf_static", time=0):
        fields = self.build_header(parent, time), child, self.build_transform(rotation, position)
        entry = self.build("geometry_msgs/TransformStamped", *fields)
        self.write_message(topic, time, self.build("tf2_msgs/TFMessage", [entry]))

    def write_scan(self, topic, frame_id, angles, ranges, time=0, time_increment=0):
        """The valid range is 0.1 to 30 m."""
        layout = angles[0], angles[-1], angles[1] - angles[0], time_increment, 0.1, 0.1, 30
        fields = self.build_header(frame_id, time), *layout, np.float32(ranges), np.zeros(0, "f4")
        self.write_message(topic, time, self.build("sensor_msgs/LaserScan", *fields))

    def write_cloud(self, topic, frame_id, points, time=0):
        fields = [self.build("sensor_msgs/PointField", name, 4 * index, 7, 1) for index, name in enumerate("ixyz")]
        data = np.pad(points, ((0, 0), (1, 1))).astype("<f4").ravel().view("u1")
        layout = 1, len(points), fields, False, 20, len(data), data, False
        header = self.build_header(frame_id, time)
        self.write_message(topic, time, self.build("sensor_msgs/PointCloud2", header, *layout))


@cache
def build_scene(kind="room"):
    return rendering.build_scene(kind, 1)


@cache
def render_view(time, kind="room", size=RENDER_SIZE):
    return rendering.render(build_scene(kind), build_scene(kind).camera(time), size)


def read_frames(root, **options):
    """Return the image, depth and geometry of each frame of the recording dataset."""
    dataset, frames = read_dataset("recording", DatasetOptions(root=root, **options), scratch=Path("frames").absolute())
    return [
        (dataset.read_image(frame), dataset.read_ground_truth(frame, "depth"), dataset.read_geometry(frame))
        for frame in frames
    ]


def read_captures(root, calibration=None, **options):
    return read_bag(find_bags(Path(root)), Path("frames"), DatasetOptions(root=root, **options), calibration)


def read_depth(root, calibration=None, **options):
    captures = read_captures(root, calibration, **options)
    return np.asarray(Image.open(captures.root / captures.frames[0].depth))


def write_numbered_bag(path, times, stamps=None, first_index=0, **options):
    """Frame N has red = N % 256 and a depth of 1000 + N millimetres."""
    with BagWriter(path, **options) as bag:
        for index, (time, stamp) in enumerate(zip(times, stamps or times, strict=True), first_index):
            rgb, depth = np.full((16, 16, 3), index % 256, "u1"), np.full((16, 16), 1000 + index, "u2")
            bag.write_image(COLOR_TOPIC, "color", rgb, "rgb8", time, stamp)
            bag.write_image(DEPTH_TOPIC, "color", depth, "16UC1", time + 0.01, stamp)


def read_frame_numbers(captures):
    """Return N for each frame of `write_numbered_bag`, and check that its image and depth belong together."""
    numbers = []
    for frame in captures.frames:
        numbers.append(round(1000 * Image.open(captures.root / frame.depth).getpixel((0, 0))) - 1000)
        assert Image.open(captures.root / frame.image).getpixel((0, 0))[0] == numbers[-1] % 256
    return numbers


def build_step_depth():
    """A plane at 0.75 m covers columns 0 to 31, in front of one at 3 m."""
    return np.tile(np.repeat([0.75, 3], 32), (48, 1)).astype("f4")


def find_step_edge(depth):
    """Return the right edge of the near plane, in pixels of an image of `SIZE` from its left border."""
    return (np.flatnonzero(depth[len(depth) // 2] == 0.75).max() + 1) * SIZE[1] / depth.shape[1]
