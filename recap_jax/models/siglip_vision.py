"""SmolVLM's (Idefics3's) SigLIP tower and pixel-shuffle connector, and the square views that they read."""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
from PIL import Image

from recap_jax.devices import sharding
from recap_jax.models import kernels
from recap_jax.models.inputs import CHANNELS, Patches, View
from recap_jax.models.layers import LayerNorm, Linear, Table, embed_pixels, stacked
from recap_jax.models.vision import VisionConfig

IMAGE, BORDER, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
PLACEHOLDERS: tuple[str, ...] = IMAGE, BORDER, WHOLE


@dataclasses.dataclass(frozen=True)
class SiglipVision(VisionConfig):
    side: int  # patches along a view's side
    norm_epsilon: float

    PUBLISHED_PREFIXES: ClassVar = {
        "embed_tokens.": "model.text_model.embed_tokens.",
        "decoder.layers.": "model.text_model.layers.{}.",
        "decoder.": "model.text_model.",
        "visual.embeddings.": "model.vision_model.embeddings.",
        "visual.layers.": "model.vision_model.encoder.layers.{}.",
        "visual.connector.": "model.connector.modality_projection.proj.",
        "visual.": "model.vision_model.",
    }
    MODULE_PREFIXES: ClassVar[dict[str, str]] = {}

    @property
    def patch_unit(self) -> int:
        return self.side**2

    def tower(self, dtype: Any, parent: Any = None) -> nn.Module:
        return Tower(self, dtype, parent=parent)

    def encode(self, processor: Any, image: Image.Image) -> tuple[str, list[View]]:
        """The image's markup in a prompt, and its views: any tiles in reading order, then the whole."""
        options = dict.fromkeys(["do_rescale", "do_normalize", "do_pad"], False)
        processed = processor(images=[image], return_row_col_info=True, **options)
        [[rows]], [[columns]] = processed["rows"], processed["cols"]
        tiles = "".join(
            "".join(f"{BORDER}<row_{row + 1}_col_{column + 1}>{IMAGE}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        markup = (tiles and f"{tiles}\n") + BORDER + WHOLE + IMAGE + BORDER
        return markup, [self._view(pixels) for pixels in processed["pixel_values"][0]]

    def _view(self, pixels: np.ndarray) -> View:
        side, size, count = self.side, self.patch_size, self.patch_unit
        grid = pixels[:, : side * size, : side * size].reshape(CHANNELS, side, size, side, size)
        patches = Patches(
            content=grid.transpose(1, 3, 0, 2, 4).reshape(count, -1).astype(np.uint8),
            positions=np.indices((side, side), np.int32).reshape(2, -1).T,
            images=np.zeros(count, np.int32),
            windows=np.zeros(count, np.int32),
        )
        tokens = count // self.merge**2
        return View(patches, np.arange(tokens), token_grid=(1, tokens), size=(pixels.shape[2], pixels.shape[1]))


class PatchEmbedding(nn.Module):
    config: SiglipVision
    dtype: Any

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        config = self.config
        shape = (config.width, CHANNELS, config.patch_size, config.patch_size)
        kernel = self.param("weight", nn.initializers.normal(0.02), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[:1]).astype(self.dtype)
        return embed_pixels(pixels, kernel, config.pixel_mean, config.pixel_std, self.dtype) + bias


class Embeddings(nn.Module):
    config: SiglipVision
    dtype: Any

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        positions = Table(self.config.patch_unit, self.config.width, name="position_embedding").weight
        return PatchEmbedding(self.config, self.dtype, name="patch_embedding")(pixels) + positions.astype(self.dtype)


class VisionAttention(nn.Module):
    config: SiglipVision

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        queries, keys, values = (
            Linear(self.config.width, use_bias=True, name=name)(x).reshape(*x.shape[:2], self.config.heads, -1)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        mixed = kernels.attend(queries, kernels.KeyValues(keys, values), None, self.config.execution.kernel)
        return Linear(self.config.width, use_bias=True, name="out_proj")(mixed.reshape(x.shape))


class MLP(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = sharding.split_channels(Linear(self.hidden, use_bias=True, name="fc1")(x)).astype(np.float32)
        return Linear(x.shape[-1], use_bias=True, name="fc2")(nn.gelu(hidden, approximate=True).astype(x.dtype))


class Layer(nn.Module):
    config: SiglipVision

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        config = self.config
        x = sharding.split_rows(x)
        x += VisionAttention(config, name="self_attn")(LayerNorm(config.norm_epsilon, name="layer_norm1")(x))
        return x + MLP(config.mlp_width, name="mlp")(LayerNorm(config.norm_epsilon, name="layer_norm2")(x)), None


class Tower(nn.Module):
    config: SiglipVision
    dtype: Any

    @nn.compact
    def __call__(self, patches: Patches) -> jax.Array:
        """Rows of whole views -> one feature per image token, [R, N / merge^2, D]."""
        config, (rows, _, pixel_count) = self.config, patches.content.shape
        x = Embeddings(config, self.dtype, name="embeddings")(patches.content.reshape(-1, config.side**2, pixel_count))
        x, _ = stacked(Layer, config.depth, config.execution, in_axes=0)(config, name="layers")(x)
        x = LayerNorm(config.norm_epsilon, name="post_layernorm")(x)

        # The pixel shuffle: a token is its square of patches, row by row.
        tokens, merge = config.side // config.merge, config.merge
        x = x.reshape(-1, tokens, merge, tokens, merge, config.width).swapaxes(2, 3)
        return Linear(config.output_width, name="connector")(x.reshape(rows, -1, merge**2 * config.width))
