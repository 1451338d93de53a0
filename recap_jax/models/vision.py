"""What every vision tower's config has. A family adds its own sizes, tensor names and image encoding."""

import dataclasses

from recap_jax.models.layers import Execution


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    width: int
    depth: int
    mlp_width: int
    heads: int
    output_width: int
    patch_size: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    execution: Execution = dataclasses.field(default_factory=Execution, kw_only=True)
