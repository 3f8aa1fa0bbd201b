"""Surface materials, and samplers of common ones."""

import colorsys
from random import Random
from typing import NamedTuple

from .sampling import Range
from .textures import IMAGE_TEXTURE_COUNT, PAINTING_TEXTURE_COUNT, ROUGH_TEXTURE_COUNT

type Color = tuple[float, float, float]  # gamma-encoded RGB in [0, 1]


class Material(NamedTuple):
    """The shading parameters of a part."""

    color: Color  # tints the texture
    texture: str = "plain"  # a key of TEXTURE_GENERATORS
    tile_size: float = 1.0  # metres per texture tile; 0 fits one tile to each face
    gloss: float = 0.0  # specular strength, from 0 (diffuse) to 1 (glass)
    emission: float = 0.0  # emitted radiance, relative to the albedo


WHITE = Material((0.93, 0.92, 0.9), gloss=0.2)
BLACK = Material((0.11, 0.11, 0.12), gloss=0.3)
STEEL = Material((0.62, 0.63, 0.65), gloss=0.6)


def sample_color(rng: Random, hue: Range, saturation: Range, value: Range) -> Color:
    """Sample a color from `rng`, uniformly in the HSV ranges `hue` (modulo 1), `saturation` and `value`."""
    return colorsys.hsv_to_rgb(rng.uniform(*hue) % 1, rng.uniform(*saturation), rng.uniform(*value))


def sample_muted_color(rng: Random) -> Color:
    """Sample a low-saturation color from `rng`: mostly beige or gray, as in real furnishings."""
    if rng.random() < 0.55:
        return sample_color(rng, (0.04, 0.13), (0.03, 0.35), (0.3, 0.92))
    hue = rng.choice([(-0.03, 0.06), (0.1, 0.4), (0.52, 0.63), (0, 1)])
    return sample_color(rng, hue, (0.12, 0.5), (0.3, 0.75))


def sample_wall_paint(rng: Random) -> Material:
    """Sample a pale diffuse material from `rng`."""
    hue = (0.06, 0.15) if rng.random() < 0.7 else (0, 0.7)
    return Material(sample_color(rng, hue, (0.02, 0.2), (0.74, 0.96)), tile_size=2.0)


def sample_wood(rng: Random, texture: str = "wood", tile_size: float = 0.9) -> Material:
    """Sample a brown material from `rng`, whose `texture` repeats every `tile_size` metres."""
    return Material(sample_color(rng, (0.055, 0.1), (0.3, 0.62), (0.33, 0.88)), texture, tile_size, gloss=0.35)


def sample_veneer(rng: Random) -> Material:
    """Sample a furniture surface from `rng`: wood, white or a muted color."""
    woods = [sample_wood(rng) for _ in range(3)]
    return rng.choice([*woods, WHITE, Material(sample_muted_color(rng), gloss=0.2)])


def sample_cloth(rng: Random) -> Material:
    """Sample a plain or patterned textile from `rng`."""
    texture = rng.choice(["fabric", "fabric", "creased", "creased", "creased", "stripes", "plaid", "ornament"])
    return Material(sample_muted_color(rng), texture, rng.uniform(0.5, 1.0))


def sample_plastic(rng: Random) -> Material:
    """Sample a glossy material of any hue from `rng`."""
    return Material(sample_color(rng, (0, 1), (0, 0.7), (0.3, 0.95)), gloss=0.5)


def sample_painting(rng: Random, emission: float = 0.0) -> Material:
    """Sample a material with a painting texture and the given `emission` from `rng`."""
    texture = f"painting{rng.randrange(PAINTING_TEXTURE_COUNT)}"
    return Material((1, 1, 1), texture, rng.uniform(0.7, 2.5), emission=emission)


def sample_foliage(rng: Random, tile_size: float = 4.0) -> Material:
    """Sample a green material from `rng`, whose leaf texture repeats every `tile_size` metres."""
    return Material(sample_color(rng, (0.18, 0.31), (0.4, 0.68), (0.42, 0.68)), "leaves", tile_size)


def sample_rough_texture(rng: Random) -> str:
    """Sample the name of a tintable rough texture from `rng`."""
    return f"litter{rng.randrange(ROUGH_TEXTURE_COUNT)}"


def sample_print(rng: Random, tile_size: float) -> Material:
    """Sample a material from `rng`, whose image texture repeats every 0.5 to 2 times `tile_size` metres."""
    texture = f"print{rng.randrange(IMAGE_TEXTURE_COUNT)}"
    return Material((1, 1, 1), texture, tile_size * 2 ** rng.uniform(-1, 1), gloss=rng.uniform(0, 0.4))
