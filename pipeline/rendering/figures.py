"""Articulated people, cyclists and quadrupeds in random poses. Each stands on the local origin and faces +y."""

import math
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np

from .builder import MeshBuilder
from .materials import (
    BLACK,
    STEEL,
    Material,
    sample_cloth,
    sample_color,
    sample_muted_color,
    sample_plastic,
    sample_print,
    sample_rough_texture,
    sample_veneer,
)
from .primitives import BOX, COARSE_SPHERE, CONE, ROD, ROUNDED_BOX, SPHERE, Primitive, revolve_profile

_LIMB_PROFILE = [(0, -0.13), (0.4, -0.05), (0.5, 0.25), (0.39, 0.75), (0.35, 1.02), (0, 1.1)]
_TORSO_PROFILE = [(0, -0.2), (0.4, -0.1), (0.48, 0.1), (0.41, 0.4), (0.5, 0.78), (0.43, 0.97), (0, 1.07)]
_LIMB = Primitive(revolve_profile(_LIMB_PROFILE, 9), crease_angle=80)
_TORSO = Primitive(revolve_profile(_TORSO_PROFILE, 14), crease_angle=80)
_SKIRT = Primitive(revolve_profile([(0.28, 0), (0.4, 0.35), (0.5, 1)]))

# In radians: the torso's forward tilt, then (hip flexion, knee flexion) for each leg.
_POSES = {
    "stand": (0, (0.05, 0.05), (0, 0.1)),
    "walk": (0.05, (0.45, 0.15), (-0.25, 0.35)),
    "run": (0.25, (0.95, 1.1), (-0.45, 1.1)),
    "bend": (1.0, (0.3, 0.4), (0.1, 0.3)),
    "kick": (-0.2, (1.3, 0.3), (0, 0.15)),
    "crouch": (0.55, (1.7, 2.3), (1.5, 2.2)),
    "kneel": (0.1, (1.5, 1.5), (0, 1.55)),
    "sit": (-0.05, (1.5, 1.45), (1.5, 1.3)),
    "sprawl": (-0.2, (1.55, 0.05), (2.1, 1.2)),
    "lie": (-1.5, (1.55, 0.05), (1.9, 0.7)),
}
_CYCLING_POSE = (0.7, (1.2, 1.6), (0.5, 0.55))


class _Bone(NamedTuple):
    """One link of a kinematic chain. Its angles are absolute, and at zero it points down."""

    length: float  # metres
    flexion: float  # radians towards +y
    abduction: float  # radians towards +x


def _compute_joints(root: np.ndarray, *bones: _Bone) -> np.ndarray:
    """Return the joint positions, (len(bones) + 1, 3), of the chain of `bones` that starts at `root`."""
    length, flexion, abduction = np.array(bones).T
    directions = np.array(
        [np.sin(abduction), np.cos(abduction) * np.sin(flexion), -np.cos(abduction) * np.cos(flexion)]
    )
    return np.cumsum([root, *(length * directions).T], axis=0)


def _sample_clothing(rng: Random) -> Material:
    cloths = [sample_cloth(rng), sample_cloth(rng), sample_print(rng, tile_size=0.6)]
    return rng.choice([*cloths, sample_plastic(rng)._replace(texture="creased")])


def add_person(builder: MeshBuilder, is_cycling: bool = False) -> np.ndarray:
    """Add an adult to `builder`, on a bicycle if `is_cycling`. Return the head's center, (3,) in local metres."""
    rng = builder.rng
    pose = "cycle" if is_cycling else rng.choice([*_POSES, "stand", "stand", "stand", "walk", "walk", "sit"])
    torso_tilt, *leg_angles = _POSES.get(pose, _CYCLING_POSE)
    skin = Material(sample_color(rng, (0.03, 0.08), (0.25, 0.55), (0.3, 0.95)), gloss=0.2)
    shirt, trousers = _sample_clothing(rng), _sample_clothing(rng)
    shoes = Material(sample_muted_color(rng))
    girth = rng.uniform(0.9, 1.35)  # scales the widths of the torso and limbs

    # Joint positions are relative to the pelvis.
    torso_flexion = math.pi - torso_tilt + rng.gauss(0, 0.08)
    sides = rng.sample([-1, 1], 2)
    legs = [_sample_leg_joints(rng, side, *angles) for side, angles in zip(sides, leg_angles, strict=True)]
    neck_bone = _Bone(0.17, (torso_flexion + math.pi) / 2, rng.gauss(0, 0.15))
    pelvis, neck, head = _compute_joints(np.zeros(3), _Bone(0.53, torso_flexion, 0), neck_bone)
    lowest_z = np.min(legs, axis=(0, 1))[2]
    pelvis_height = 0.98 if is_cycling else max(0.04 - lowest_z, 0.11)

    with builder.push_group("person", (0, 0, pelvis_height)):
        builder.add_segment(_TORSO, pelvis, neck, 0.37 * girth, shirt, depth=0.23 * girth)
        builder.add_segment(_LIMB, neck * 0.95, head, 0.115, skin)
        _add_head(builder, head, skin)
        for leg in legs:
            shin = rng.choice([trousers] * 5 + [skin])
            _add_limb(builder, leg, (0.18 * girth, 0.13 * girth, 0.1), (trousers, shin, shoes))
        if pose in ("stand", "walk") and rng.random() < 0.3:
            hem = (0, 0, -rng.uniform(0.35, 0.8))
            builder.add_segment(_SKIRT, neck * 0.25, hem, 0.62 * girth, trousers, depth=0.5 * girth)
        if rng.random() < 0.2:
            backpack_bottom, backpack_top = neck * 0.3 - (0, 0.18, 0), neck * 0.92 - (0, 0.18, 0)
            builder.add_segment(ROUNDED_BOX, backpack_bottom, backpack_top, 0.3, _sample_clothing(rng), depth=0.2)
        forearm = rng.choice([shirt, skin])
        base_flexion, amplitude = (0.6, 0.0) if is_cycling else (0.0, rng.choice([0.2, 0.6, 1.4]))
        for side in (-1, 1):
            shoulder = neck * 0.88 + (side * 0.17 * girth, 0, 0)
            arm = _sample_arm_joints(rng, side, shoulder, base_flexion, amplitude)
            _add_limb(builder, arm, (0.115 * girth, 0.09 * girth, 0.07), (shirt, forearm, skin))
    if pose == "sit":
        with builder.push_group("chair"):
            seat, seat_width = rng.choice([BOX, ROUNDED_BOX]), rng.uniform(0.4, 1.5)
            builder.add_part(seat, (0, 0, 0), (seat_width, 0.45, pelvis_height - 0.09), sample_veneer(rng))
    if is_cycling:
        _add_bicycle(builder)
    return head + np.array([0, 0, pelvis_height])


def _add_cyclist(builder: MeshBuilder) -> np.ndarray:
    return add_person(builder, is_cycling=True)


def _sample_leg_joints(rng: Random, side: int, hip_flexion: float, knee_flexion: float) -> np.ndarray:
    """Return the hip, knee, ankle and toe, (4, 3), of the leg on `side` (-1 or 1), with noise added to the pose."""
    hip_flexion += rng.gauss(0, 0.08)
    abduction = side * abs(rng.gauss(0.05, 0.12))
    thigh = _Bone(0.43, hip_flexion, abduction)
    shin = _Bone(0.43, hip_flexion - knee_flexion, abduction / 2)
    foot = _Bone(0.17, shin.flexion + 1.4, abduction)
    return _compute_joints(np.array([side * 0.09, 0, 0]), thigh, shin, foot)


def _sample_arm_joints(
    rng: Random, side: int, shoulder: np.ndarray, base_flexion: float, amplitude: float
) -> np.ndarray:
    """Return the shoulder, elbow, wrist and fingertip, (4, 3), for a random gesture of `amplitude` radians."""
    flexion = base_flexion + rng.gauss(amplitude / 2, amplitude)
    abduction = side * (0.12 + amplitude * rng.random())
    forearm_flexion = flexion + 0.3 + min(2 * amplitude, 1.8) * rng.random()
    upper_arm = _Bone(0.29, flexion, abduction)
    forearm = _Bone(0.26, forearm_flexion, abduction * rng.uniform(-0.5, 1))
    hand = _Bone(0.14, forearm_flexion + 0.2, 0)
    return _compute_joints(shoulder, upper_arm, forearm, hand)


def _add_limb(
    builder: MeshBuilder, joints: np.ndarray, widths: tuple[float, ...], materials: tuple[Material, ...]
) -> None:
    for (start, end), width, material in zip(pairwise(joints), widths, materials, strict=True):
        builder.add_segment(_LIMB, start, end, width, material)


def _add_head(builder: MeshBuilder, center: np.ndarray, skin: Material) -> None:
    rng = builder.rng
    hair = Material(sample_color(rng, (0.04, 0.11), (0.1, 0.7), (0.08, 0.6)), "wood", 0.2)
    hair_length = rng.choice([0, 0, 0.1])
    hair_size = (0.18 + hair_length / 3, 0.21, 0.2 + hair_length)
    with builder.push_group(None, tuple(center), yaw=rng.gauss(0, 0.5)):
        builder.add_part(SPHERE, (0, 0.015, -0.12), (0.16, 0.19, 0.24), skin)
        builder.add_part(SPHERE, (0, -0.02, -0.06 - hair_length), hair_size, hair)
        builder.add_part(COARSE_SPHERE, (0, 0.105, -0.04), (0.034, 0.045, 0.06), skin)  # nose
        builder.add_part(COARSE_SPHERE, (0, 0.088, -0.07), (0.052, 0.02, 0.016), Material((0.5, 0.22, 0.2)))  # mouth
        for side in (-1, 1):
            builder.add_part(COARSE_SPHERE, (side * 0.033, 0.096, 0.01), (0.028, 0.014, 0.014), BLACK)  # eye
            builder.add_part(COARSE_SPHERE, (side * 0.08, 0.015, -0.035), (0.02, 0.03, 0.06), skin)  # ear
        if rng.random() < 0.2:
            diameter, hat = rng.uniform(0.22, 0.4), rng.choice([COARSE_SPHERE, CONE])
            builder.add_part(hat, (0, 0, 0.055), (diameter, diameter, 0.13), _sample_clothing(rng))


def _add_bicycle(builder: MeshBuilder) -> None:
    paint = sample_plastic(builder.rng)
    # Points are (y, z), in metres.
    rear_hub, front_hub, crank = (-0.25, 0.34), (0.82, 0.34), (0.2, 0.3)
    saddle, handlebar = (0, 0.9), (0.68, 1)
    with builder.push_group("bicycle"):
        for start, end in pairwise([saddle, rear_hub, crank, saddle, handlebar, front_hub, handlebar, crank]):
            builder.add_segment(ROD, (0, *start), (0, *end), 0.035, paint)
        builder.add_segment(ROD, (-0.28, *handlebar), (0.28, *handlebar), 0.03, BLACK)
        for y, z in (rear_hub, front_hub):
            angles = np.linspace(0, math.tau, 17)
            rim = [(0, y + 0.32 * math.cos(angle), z + 0.32 * math.sin(angle)) for angle in angles]
            for rim_point, next_rim_point in pairwise(rim):
                builder.add_segment(ROD, rim_point, next_rim_point, 0.045, BLACK)
                builder.add_segment(ROD, (0, y, z), rim_point, 0.004, STEEL)  # spoke


def add_quadruped(builder: MeshBuilder) -> np.ndarray:
    """Add an animal of cat to horse size to `builder`. Return the head's center, (3,) in local metres."""
    rng = builder.rng
    scale = 0.25 * 5 ** rng.random()
    fur_color = sample_color(rng, (0.04, 0.11), (0, 0.65), (0.12, 0.92))
    fur = Material(fur_color, rng.choice(["fabric", "creased", "clouds", "stripes", sample_rough_texture(rng)]), scale)
    leg_length = scale * rng.uniform(0.5, 1)
    body_length = scale * rng.uniform(0.8, 1.3)
    girth = scale * rng.uniform(0.36, 0.62)
    leg_flexion_std = rng.uniform(0, 0.45)
    abduction = rng.gauss(0, 0.35)  # of the neck, muzzle and tail
    head_size = girth * rng.uniform(0.5, 0.7)

    rump = np.array([0, -body_length / 2, leg_length])
    chest = np.array([0, body_length / 2, leg_length * 1.05])
    neck_bone = _Bone(scale * rng.uniform(0.3, 0.65), rng.uniform(1, 2.8), abduction)
    muzzle_bone = _Bone(head_size * rng.uniform(0.8, 1.6), 1.1, 1.5 * abduction)
    neck_joints = _compute_joints(chest * (1, 0.85, 1), neck_bone, muzzle_bone)
    _, head, nose = neck_joints
    muzzle = nose - head

    with builder.push_group("animal"):
        builder.add_segment(_TORSO, rump, chest, girth * 0.9, fur, depth=girth)
        _add_limb(builder, neck_joints, (girth * 0.7, head_size * 0.75), (fur, fur))
        builder.add_segment(SPHERE, head - muzzle * 0.4, head + muzzle * 0.55, head_size, fur)
        tail_bones = [_Bone(scale * 0.25, -rng.uniform(0.2, 2.4), abduction) for _ in range(2)]
        tail_joints = _compute_joints(rump * (1, 1.25, 1.1), *tail_bones)
        _add_limb(builder, tail_joints, (girth * 0.18, girth * 0.14), (fur, fur))
        for side in (-1, 1):
            ear_tip = head + head_size * np.array([side * 0.6, -0.1, 0.95])
            builder.add_segment(CONE, head, ear_tip, head_size * 0.6, fur, depth=head_size * 0.3)
            eye = head + muzzle * 0.3 + head_size * np.array([side * 0.36, 0, 0.12])
            builder.add_part(COARSE_SPHERE, tuple(eye), (head_size * 0.16,) * 3, BLACK)
            for body_end in (rump, chest):
                flexion = rng.gauss(0, leg_flexion_std)
                hip = body_end * (1, 0.85, 1) + (side * girth / 4, 0, 0)
                thigh, shin = _Bone(leg_length * 0.55, flexion + 0.1, 0), _Bone(leg_length / 2, flexion - 0.2, 0)
                _add_limb(builder, _compute_joints(hip, thigh, shin), (girth * 0.42, girth * 0.22), (fur, fur))
    return head


def add_random_figure(builder: MeshBuilder) -> np.ndarray:
    """Add a person, animal or cyclist to `builder`. Return the head's center, (3,) in local metres."""
    add_figure = builder.rng.choice([add_person, add_person, add_person, add_quadruped, add_quadruped, _add_cyclist])
    return add_figure(builder)
