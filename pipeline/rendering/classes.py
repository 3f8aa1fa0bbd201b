"""The semantic classes of `View.classes`. The ring's classes come first, so its labels are 0 to 24."""

OBJECT_NAMES = (
    *("apple", "pear", "banana", "orange", "lemon", "grapes", "pineapple", "watermelon"),
    *("carrot", "pumpkin", "mushroom", "aubergine", "broccoli", "pepper", "corn", "doughnut"),
    *("duck", "teddy", "snowman", "rocket", "robot", "train", "skittle", "stacker"),
)
CLASS_NAMES = (
    "background",  # the ring's disc and dome
    *OBJECT_NAMES,
    *("floor", "rug", "ceiling", "wall", "door", "window", "curtain", "picture"),
    *("bed", "sofa", "chair", "table", "cabinet", "shelf", "appliance", "screen", "lamp", "clutter"),
    *("sky", "road", "pavement", "terrain", "building", "fence", "vegetation", "car", "pole", "sign", "person"),
    *("animal", "bicycle", "land", "rock", "water"),
)
CLASS_IDS = {name: index for index, name in enumerate(CLASS_NAMES)}

# Only the upward faces of these classes are ground. This excludes the sides of kerbs, and the ring's dome.
LEVEL_GROUND_CLASS_IDS = [CLASS_IDS[name] for name in ("background", "floor", "rug", "road", "pavement", "terrain")]
# These classes are ground at any slope, including under snow.
SLOPED_GROUND_CLASS_IDS = [CLASS_IDS[name] for name in ("land", "water")]
OVERHEAD_CLASS_IDS = [CLASS_IDS[name] for name in ("background", "ceiling", "sky")]
