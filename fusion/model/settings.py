"""The settings of the fusion network's architecture."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...common.plugins import CodeName
from .settings_table import SettingsTable

Width = Annotated[int, Field(gt=0, le=2048, multiple_of=4)]  # divisible by the number of attention heads


class ModelSettings(SettingsTable):
    """The architecture of the fusion network: the `[model]` table of a recipe. Instances are immutable.

    Attributes:
        network: A custom nn.Module class, or its `package.module:Class` name, that replaces the fusion network.
            It sets `memory_slots` to 0 and `gating` to False. Of the other settings, only `camera` applies to it.
        gating: Whether each cue is multiplied by its reliability gate, exp(-centered log-variance).
        gate_clamp: The (min, max) of the centered log-variance. The default gives gates from exp(-4) to 1.
        frame_gate: Whether to attenuate a cue further if its mean variance over a frame exceeds the maximum among
            the training frames.
        v1_widths: The channel counts of V1's two convolutions.
        v2_width: The channel count of V2 and the decoder's output: a multiple of 4, at most 2,048.
        v2_window: The side of V2's attention window in cells, from 2 to 16.
        v2_repeats: The number of times that the V2 block is applied, with shared weights: T in Algorithm 2.
        v2_skip: Whether the decoder has a skip connection from V2, which bypasses V3 and the memory.
        v3_widths: The channel counts of V3 at 1/8 and 1/16 size: multiples of 4, at most 2,048.
        v3_blocks: The number of Swin blocks at 1/8 and 1/16 size.
        v3_mlp_ratio: The hidden width of each Swin block's MLP, as a multiple of the block's width.
        coarse_cues_join_v3: Whether cues of stride 16 or more are also added at 1/16 size, bypassing V2's few
            channels.
        memory_slots: The number of memory slots. 0 disables the memory.
        memory_width: The channel count of each slot.
        memory_top_k: The number of tokens that each slot aggregates in a write.
        memory_temperature: The divisor of the attention scores between tokens and slots. Lower is more selective.
        learn_eta: Whether the write gates are learned. If False, they stay at 0.1.
        bins: The number of adaptive depth bins, from 2 to 1,024.
        bins_layers: The number of transformer decoder layers in the bin head.
        bin_prior: The target of the bins' KL term: "empirical" (the quantiles of the training depths), or "blended"
            with even spacing over a wider range.
        initial_bins: The bin edges before training: those of the "prior", or evenly spaced in "log" depth.
        upsampling: The method from 1/4 to full size: "convex" (learned), "guided" (a guided filter) or "bilinear".
        weighted_guide: Whether the guided filter weights each pixel by the reliability gate of `edges`.
        camera: Whether pixel rays are an input, and depth is scaled in proportion to the focal length.

    Raises:
        ConfigurationError: A keyword is unknown, or a value is out of range.
    """

    network: CodeName | None = None
    gating: bool = True
    gate_clamp: tuple[float, float] = (0, 4)
    frame_gate: bool = True
    v1_widths: tuple[PositiveInt, PositiveInt] = (16, 24)
    v2_width: Width = 32
    v2_window: Annotated[int, Field(ge=2, le=16)] = 4
    v2_repeats: Annotated[int, Field(ge=1, le=16)] = 1
    v2_skip: bool = True
    v3_widths: tuple[Width, Width] = (48, 128)
    v3_blocks: tuple[PositiveInt, PositiveInt] = (1, 3)
    v3_mlp_ratio: PositiveFloat = 2
    coarse_cues_join_v3: bool = True
    memory_slots: NonNegativeInt = 32
    memory_width: PositiveInt = 128
    memory_top_k: PositiveInt = 8
    memory_temperature: PositiveFloat = 1
    learn_eta: bool = True
    bins: Annotated[int, Field(ge=2, le=1024)] = 64
    bins_layers: PositiveInt = 1
    bin_prior: Literal["blended", "empirical"] = "blended"
    initial_bins: Literal["prior", "log"] = "prior"
    upsampling: Literal["convex", "guided", "bilinear"] = "convex"
    weighted_guide: bool = False
    camera: bool = True

    @model_validator(mode="before")
    @classmethod
    def _disable_memory_and_gates_for_custom_network(cls, values: Any) -> Any:
        is_custom = isinstance(values, dict) and values.get("network")
        return values | {"memory_slots": 0, "gating": False} if is_custom else values
