"""Qwen2.5-VL's windowed vision tower and merger, and the patch order that they expect."""

import dataclasses
import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from recap_jax.devices import sharding
from recap_jax.models import kernels
from recap_jax.models.inputs import CHANNELS, Patches, View
from recap_jax.models.layers import Linear, RMSNorm, Rotation, SwiGLU, embed_pixels, rotate, rotation, stacked
from recap_jax.models.vision import VisionConfig

NORM_EPSILON = 1e-6
IMAGE = "<|image_pad|>"
PLACEHOLDERS: tuple[str, ...] = IMAGE, "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"


@dataclasses.dataclass(frozen=True)
class QwenVision(VisionConfig):
    frames: int  # time slots of the patch kernel; a still image fills them all
    window: int  # patches along a window's side
    full_attention: tuple[int, ...]  # blocks that see a whole image
    rope_base: float

    PUBLISHED_PREFIXES: ClassVar = {
        "visual.patch_embed.": "visual.patch_embed.proj.",
        "visual.blocks.": "visual.blocks.{}.",
        "visual.merger.mlp_in.": "visual.merger.mlp.0.",
        "visual.merger.mlp_out.": "visual.merger.mlp.2.",
    }
    # The names of transformers' modules, which some of its versions save -> the published ones.
    MODULE_PREFIXES: ClassVar = {"model.language_model.": "model.", "model.visual.": "visual."}

    @property
    def patch_unit(self) -> int:
        return self.merge**2

    def tower(self, dtype: Any, parent: Any = None) -> nn.Module:
        return Tower(self, dtype, parent=parent)

    def encode(self, processor: Any, image: Image.Image) -> tuple[str, list[View]]:
        """The image's markup in a prompt, and its one view, with the patches sorted window by window.

        Pixels stay bytes of one frame, an eighth of the processor's own output, until they are on the device.
        """
        size, merge, limits = self.patch_size, self.merge, (processor.size.shortest_edge, processor.size.longest_edge)
        tall, wide = smart_resize(image.height, image.width, size * merge, *limits)
        height, width = tall // size, wide // size
        pixels = np.asarray(image.resize((wide, tall), processor.resample)).reshape(height, size, width, size, CHANNELS)

        # Tokens go row by row, and so do each token's patches.
        grid = np.indices((height, width), np.int32).reshape(2, height // merge, merge, width // merge, merge)
        positions = grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        windows = positions[:, 0] // self.window * width + positions[:, 1] // self.window
        order = np.argsort(windows, kind="stable")
        patches = Patches(
            content=pixels.transpose(0, 2, 4, 1, 3)[*positions[order].T].reshape(height * width, -1),
            positions=positions[order],
            images=np.zeros(height * width, np.int32),
            windows=np.searchsorted(windows[order], windows[order]).astype(np.int32),
        )
        return IMAGE, [View(patches, np.argsort(order[:: merge**2]), (height // merge, width // merge), (wide, tall))]


class PatchEmbedding(nn.Module):
    config: QwenVision
    dtype: Any

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        config = self.config
        shape = (config.width, CHANNELS, config.frames, config.patch_size, config.patch_size)
        weight = self.param("weight", nn.initializers.normal(0.02), shape).astype(self.dtype)
        kernel = weight.sum(axis=2, dtype=jnp.float32)
        return embed_pixels(pixels, kernel, config.pixel_mean, config.pixel_std, self.dtype)


class VisionAttention(nn.Module):
    config: QwenVision

    @nn.compact
    def __call__(self, x: jax.Array, rope: Rotation, patches: Patches, full: jax.Array) -> jax.Array:
        config = self.config
        projected = Linear(3 * config.width, use_bias=True, name="qkv")(x)
        queries, keys, values = jnp.unstack(projected.reshape(*x.shape[:2], 3, config.heads, -1), axis=2)
        queries, own = rotate(queries, rope), kernels.KeyValues(rotate(keys, rope), values)
        attend = functools.partial(kernels.attend, queries, own, kernel=config.execution.kernel)
        whole, windows = kernels.Mask(patches.images), kernels.Mask(patches.windows, longest=config.window**2)
        mixed = jax.lax.cond(full, lambda: attend(whole), lambda: attend(windows))
        return Linear(config.width, use_bias=True, name="proj")(mixed.reshape(x.shape))


class Block(nn.Module):
    config: QwenVision

    @nn.compact
    def __call__(self, x: jax.Array, rope: Rotation, patches: Patches, full: jax.Array) -> tuple[jax.Array, None]:
        x = sharding.split_rows(x)
        normed = RMSNorm(NORM_EPSILON, name="norm1")(x)
        x += VisionAttention(self.config, name="attn")(normed, rope, patches, full)
        normed = RMSNorm(NORM_EPSILON, name="norm2")(x)
        return x + SwiGLU(self.config.mlp_width, use_bias=True, name="mlp")(normed), None


class Merger(nn.Module):
    config: QwenVision

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        joined_width = self.config.width * self.config.merge**2
        x = RMSNorm(NORM_EPSILON, name="ln_q")(x).reshape(len(x), -1, joined_width)
        x = nn.gelu(Linear(joined_width, use_bias=True, name="mlp_in")(x), approximate=False)
        return Linear(self.config.output_width, use_bias=True, name="mlp_out")(x)


class Tower(nn.Module):
    config: QwenVision
    dtype: Any

    @nn.compact
    def __call__(self, patches: Patches) -> jax.Array:
        """Rows of N patches -> one feature per image token, [R, N / merge^2, D], still in window order."""
        config = self.config
        per_axis = config.width // config.heads // 4
        frequencies = jnp.array(config.rope_base ** (-np.arange(per_axis) / per_axis), jnp.float32)
        rope = rotation((patches.positions[..., None] * frequencies).reshape(*patches.images.shape, -1))
        full = np.isin(np.arange(config.depth), config.full_attention)

        x = PatchEmbedding(config, self.dtype, name="patch_embed")(patches.content)
        blocks = stacked(Block, config.depth, config.execution, in_axes=(nn.broadcast, nn.broadcast, 0))
        x, _ = blocks(config, name="blocks")(x, rope, patches, full)
        return Merger(config, name="merger")(x)
