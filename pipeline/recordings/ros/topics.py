"""Selecting a bag's image, right image and depth topics.

Message type and encoding decide what a topic can be. Names only rank the defaults where one encoding serves several
purposes: 16UC1 holds depth, infrared images and confidence maps.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ....common.errors import ConfigurationError, DataError, format_truncated_list
from .encodings import Encoding, get_encoding
from .messages import get_frame_id
from .storage import BagReader

IMAGE_MESSAGE_TYPES = ("Image", "CompressedImage")
_TRANSPORTS = ("compressed", "compressedDepth", "zstd")
# The words that name the left and the right camera of a stereo pair.
_STEREO_WORDS = [("left", "right"), ("cam0", "cam1"), ("infra1", "infra2"), ("fisheye1", "fisheye2")]
_STEREO_WORDS += [("Infrared_1", "Infrared_2"), ("Fisheye_1", "Fisheye_2"), ("Left", "Right")]
_CONTENT_BY_WORD = {
    "depth": "depth",
    **dict.fromkeys(("ir", "infra", "infrared"), "infrared"),
    **dict.fromkeys(("confidence", "conf", "disparity", "amplitude", "mask", "thermal"), "auxiliary"),
    **dict.fromkeys(("rgb", "color", "colour", "mono", "gray", "grey"), "visible"),
}


def split_words(name: str) -> list[str]:
    """Return the lower-case alphabetic words of the snake_case or camelCase `name`."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def get_base_topic(topic: str) -> str:
    """Return `topic` without its image_transport suffix."""
    parent, _, suffix = topic.rpartition("/")
    return parent if parent and suffix in _TRANSPORTS else topic


def _guess_content(topic: str, ignored_content: str = "") -> str:
    """Return the content that the last informative word of `topic` suggests, or "" if it has none."""
    # In aligned_depth_to_color and rgb_to_depth, the word after "to" names a viewpoint.
    words = re.sub(r"\bto \w+", "", " ".join(split_words(get_base_topic(topic)))).split()
    contents = (_CONTENT_BY_WORD.get(word, "") for word in reversed(words))
    return next((content for content in contents if content not in ("", ignored_content)), "")


def _get_first_nonempty(*tiers: list[str]) -> list[str]:
    return next(filter(None, tiers), [])


def _select_raw_transports(topics: list[str]) -> list[str]:
    """Return one of `topics` for each base topic. Transports show the same content, and the raw one sorts first."""
    return list({get_base_topic(topic): topic for topic in sorted(topics, reverse=True)}.values())


def has_word(name: str, word: str) -> bool:
    """Return whether `word` occurs in `name` as a whole word, unlike "right" in "brightness"."""
    return replace_word(name, word, "") != name


def replace_word(name: str, word: str, replacement: str) -> str:
    """Return `name` with `replacement` for each whole-word occurrence of `word`."""
    return re.sub(f"{'(?<![a-z])' if word.islower() else ''}{word}(?![a-z])", replacement, name)


class StereoTopics(NamedTuple):
    """Two image topics whose names differ only in the words that name their cameras."""

    left: str
    right: str
    left_word: str
    right_word: str


class TopicCatalog:
    """The image, depth and point cloud topics of a bag.

    Attributes:
        encodings: The encoding of the first message of each Image and CompressedImage topic.
        cloud_topics: The PointCloud2 topics.
        scan_topics: The LaserScan topics.
    """

    def __init__(self, reader: BagReader) -> None:
        self._reader = reader
        self.encodings: dict[str, Encoding] = {
            topic: get_encoding(reader.read_first_message(topic))
            for topic, message_type in reader.message_types.items()
            if message_type in IMAGE_MESSAGE_TYPES
        }
        self.cloud_topics = [topic for topic, name in reader.message_types.items() if name == "PointCloud2"]
        self.scan_topics = [topic for topic, name in reader.message_types.items() if name == "LaserScan"]

    def select_image_topic(self, image_topic: str | None, depth_topic: str | None) -> str:
        """Return `image_topic` if given, or else the one default topic other than `depth_topic`.

        Raises:
            ConfigurationError: `image_topic` is not an image topic, or there are several defaults.
            DataError: The bag has no image topic.
        """
        return self._select_topic("image", image_topic, *self._list_image_topics(depth_topic))

    def list_stereo_topics(self) -> list[StereoTopics]:
        """Return the pairs of image topics that are named as the two cameras of a stereo pair."""
        candidates, _ = self._list_image_topics(None)
        pairs = (
            StereoTopics(topic, replace_word(topic, *words), *words) for topic in candidates for words in _STEREO_WORDS
        )
        return [pair for pair in pairs if pair.right != pair.left and pair.right in candidates]

    def select_stereo_topics(
        self, image_topic: str | None, right_topic: str | None, is_required: bool
    ) -> tuple[str, str] | None:
        """Return the left and the right image topic.

        Args:
            image_topic: The user's choice of the left topic.
            right_topic: The user's choice of the right topic.
            is_required: If False, None is returned unless the selected or default image topic has a right one.

        Raises:
            ConfigurationError: A topic is invalid, or a pair is required and the names do not identify one.
        """
        candidates, defaults = self._list_image_topics(None)
        image_topic = image_topic and self._select_topic("image", image_topic, candidates, [])
        if right_topic := right_topic and self._select_topic("right", right_topic, candidates, []):
            named_pairs = (pair for pair in self.list_stereo_topics() if pair.right == right_topic)
            image_topic = image_topic or next((pair.left for pair in named_pairs), None)
            if image_topic == right_topic:
                raise ConfigurationError(f"`right_topic={right_topic!r}` must differ from `image_topic`.")
            return self.select_image_topic(image_topic, right_topic), right_topic
        pairs = {pair.left: pair.right for pair in self.list_stereo_topics() if image_topic in (None, pair.left)}
        lefts = [left for left in pairs if left in defaults] or list(pairs if is_required or image_topic else ())
        lefts = _select_raw_transports(lefts)
        lefts = _get_first_nonempty([left for left in lefts if "rect" in split_words(left)], lefts)
        if len(lefts) == 1:
            return lefts[0], pairs[lefts[0]]
        if not is_required:
            return None
        raise ConfigurationError(
            f"{self._reader.path} has {'more than one' if lefts else 'no'} stereo pair by the names of its image "
            f"topics, {', '.join(candidates)}. Set `image_topic` to the left one, and `right_topic` to the right one."
        )

    def _list_image_topics(self, excluded_topic: str | None) -> tuple[list[str], list[str]]:
        """Return the topics other than `excluded_topic` that can be decoded as images, and the defaults among them."""
        excluded_base = get_base_topic(self._resolve_name(excluded_topic) or "")
        candidates = [
            topic
            for topic, encoding in self.encodings.items()
            if encoding.supports_image and get_base_topic(topic) != excluded_base
        ]
        visible, infrared, other = [], [], []
        for topic in candidates:
            encoding, content = self.encodings[topic], _guess_content(topic)
            if content == "infrared":
                infrared.append(topic)
            elif encoding.is_color or (content in ("", "visible") and not self._has_depth_encoding(topic)):
                visible.append(topic)
            elif not (encoding.supports_depth or encoding.is_truncated):
                other.append(topic)
        return candidates, _get_first_nonempty(visible, infrared, other)

    def select_depth_topic(
        self, depth_topic: str | None, image_topic: str, is_aligned: Callable[[str], bool], is_required: bool
    ) -> str | None:
        """Return `depth_topic` if given, or else the one default depth image or point cloud.

        A LaserScan is never a default, since one line is too little to train on.

        Args:
            depth_topic: The user's choice.
            image_topic: The selected image topic.
            is_aligned: Tells whether a depth image topic is aligned to `image_topic`.
            is_required: If False, None is returned for a bag with no depth image and no point cloud.

        Raises:
            ConfigurationError: `depth_topic` is not a depth topic, or there are several defaults.
            DataError: The bag has no depth topic, or its depth is lossy.
        """
        depth_topic = self._resolve_name(depth_topic)
        other_topics = [topic for topic in self.encodings if get_base_topic(topic) != get_base_topic(image_topic)]
        candidates = [topic for topic in other_topics if self.encodings[topic].supports_depth]
        likely_topics = _get_first_nonempty(
            [t for t in other_topics if self._has_depth_encoding(t) and _guess_content(t, "visible") in ("", "depth")],
            [
                topic
                for topic in other_topics
                if not self.encodings[topic].is_color and _guess_content(topic) == "depth"
            ],
        )
        maps = [topic for topic in likely_topics if topic in candidates]
        if depth_topic in self.encodings and not self.encodings[depth_topic].supports_depth:
            raise self._make_encoding_error(depth_topic)
        if likely_topics and not (depth_topic or maps or self.cloud_topics):
            raise self._make_encoding_error(likely_topics[0])

        # A depth camera's point cloud repeats its depth image.
        map_frames = self._get_frame_ids(maps)
        lidars = [
            topic
            for topic in self.cloud_topics
            if not (maps and (self._get_frame_ids([topic]) & map_frames or "depth" in split_words(topic)))
        ]
        if len(maps) > 1 and not depth_topic:
            color_frames = self._get_frame_ids(topic for topic in self.encodings if self.encodings[topic].is_color)
            registered_maps = [topic for topic in maps if self._get_frame_ids([topic]) & color_frames]
            maps = _get_first_nonempty(list(filter(is_aligned, maps)), registered_maps, maps)
        if not (is_required or depth_topic or self.has_depth(image_topic)):
            return None
        return self._select_topic(
            "depth", depth_topic, candidates + self.cloud_topics + self.scan_topics, maps + lidars
        )

    def has_depth(self, image_topic: str | None) -> bool:
        """Return whether a topic other than `image_topic` is a point cloud, or may be a depth image."""
        image_base = get_base_topic(self._resolve_name(image_topic) or "")
        return bool(self.cloud_topics) or any(
            encoding.supports_depth and _guess_content(topic, "visible") in ("", "depth")
            for topic, encoding in self.encodings.items()
            if get_base_topic(topic) != image_base and not self._is_stereo_image(topic)
        )

    def _is_stereo_image(self, topic: str) -> bool:
        """Return whether `topic` is a grayscale image of a stereo pair, whose 16 bits do not imply depth."""
        is_paired = any(topic in (pair.left, pair.right) for pair in self.list_stereo_topics())
        return is_paired and not self._has_depth_encoding(topic) and _guess_content(topic) != "depth"

    def _has_depth_encoding(self, topic: str) -> bool:
        """Return whether `topic` has a one-channel matrix type of at least 16 bits, as REP 118 specifies for depth."""
        return bool(re.fullmatch("(16|32|64)[USF]C1?", self.encodings[topic].name, re.IGNORECASE))

    def _get_frame_ids(self, topics: Iterable[str]) -> set[str]:
        return {get_frame_id(self._reader.read_first_message(topic)) for topic in topics} - {""}

    def _resolve_name(self, topic: str | None) -> str | None:
        """Return the bag's spelling of `topic`, whose leading slash is optional."""
        if not topic or topic in self._reader.message_types:
            return topic
        return next((name for name in self._reader.message_types if name.lstrip("/") == topic.lstrip("/")), topic)

    def _make_encoding_error(self, topic: str) -> DataError:
        return DataError(
            f"In {self._reader.path}, {topic} has the encoding {self.encodings[topic]}, which cannot be read as depth. "
            "Depth needs one channel of at least 16 bits, raw or as PNG. Record the raw topic or its compressedDepth "
            "transport with format png, or select another `depth_topic`."
        )

    def _select_topic(self, role: str, requested: str | None, candidates: list[str], defaults: list[str]) -> str:
        path, requested = self._reader.path, self._resolve_name(requested)
        description = "topic of depth images, PointCloud2 or LaserScan" if role == "depth" else "image topic"
        if requested in candidates:
            return requested
        if not candidates:
            topics = [
                f"{topic} ({self.encodings.get(topic) or message_type})"
                for topic, message_type in self._reader.message_types.items()
            ]
            topics.sort(key=lambda text: text.rpartition(" (")[0] not in self.encodings)
            raise DataError(f"{path} holds no {description}. Its topics are {format_truncated_list(topics, 12)}.")
        if not requested and len(raw_defaults := _select_raw_transports(defaults)) == 1:
            return raw_defaults[0]
        if requested in self.encodings:
            cause = f"cannot use {requested} ({self.encodings[requested]}) as the {description}"
        elif requested:
            cause = f"has no {description} named {requested}"
        else:
            cause = f"has {'more than one' if defaults else 'no unambiguous'} {description}"
        choices = [*defaults, *(topic for topic in candidates if topic not in defaults)]
        raise ConfigurationError(f"{path} {cause}. Set `{role}_topic` to one of {', '.join(choices)}.")
