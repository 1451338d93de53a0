"""Reads a transformers config into our own, and refuses what would load as a different model."""

from typing import Any

import numpy as np

from recap_jax.errors import UserError
from recap_jax.models.decoder import DecoderConfig
from recap_jax.models.qwen_vision import QwenVision
from recap_jax.models.siglip_vision import SiglipVision

MODEL_TYPES = ("qwen2_5_vl", "idefics3", "qwen2", "llama")


def check_supported(saved: dict[str, Any]) -> None:
    """Looks at config.json as it is saved, before transformers does."""
    if saved.get("model_type") not in MODEL_TYPES:
        raise UserError(f"its type {saved.get('model_type')!r} is not one of {', '.join(MODEL_TYPES)}")
    if saved.get("auto_map"):
        raise UserError("its config.json points to code of its own (auto_map), which is never run")
    sections = [saved, saved.get("text_config") or {}]
    if any(section.get(key) for section in sections for key in ("quantization_config", "quantization")):
        raise UserError("quantised weights are not supported")
    for rope in (section.get(key) or {} for section in sections for key in ("rope_scaling", "rope_parameters")):
        _require("the RoPE scaling", rope.get("rope_type", rope.get("type", "default")), "default", "mrope", "llama3")


def decoder_config(config: Any) -> DecoderConfig:
    text = config.get_text_config()
    llama, three_axes = text.model_type == "llama", config.model_type == "qwen2_5_vl"
    _require("the decoder", text.model_type, text.model_type if three_axes else "llama", "qwen2")
    _require("the activation", text.hidden_act, "silu")
    if getattr(text, "use_sliding_window", False):
        raise UserError("sliding-window attention is not supported")
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    # With one position axis, an image is a single row of tokens, and the axis that counts them is the width.
    sections = tuple(text.rope_parameters["mrope_section"]) if three_axes else (0, 0, head_size // 2)
    if len(sections) != 3 or sum(sections) != head_size // 2:
        raise UserError(f"the M-RoPE sections {list(sections)} do not cover half of a head of {head_size}")
    return DecoderConfig(
        vocabulary=text.vocab_size,
        width=text.hidden_size,
        depth=text.num_hidden_layers,
        mlp_width=text.intermediate_size,
        heads=text.num_attention_heads,
        key_heads=text.num_key_value_heads,
        head_size=head_size,
        norm_epsilon=text.rms_norm_eps,
        frequencies=tuple(_frequencies(text.rope_parameters, head_size).tolist()),
        sections=sections,
        qkv_bias=text.attention_bias if llama else True,
        output_bias=llama and text.attention_bias,
        mlp_bias=llama and text.mlp_bias,
        tied_head=bool(config.tie_word_embeddings),
    )


def qwen_tower(config: Any, processor: Any) -> QwenVision:
    vision = config.vision_config
    _require("the activation", vision.hidden_act, "silu")
    _require("the vision tower's RoPE scaling", vision.rope_parameters["rope_type"], "default", "axial")
    _require("the processor's do_resize", processor.do_resize, True)
    _require("the processor's patch_size", processor.patch_size, vision.patch_size)
    _require("the processor's merge_size", processor.merge_size, vision.spatial_merge_size)
    _require("the processor's temporal_patch_size", processor.temporal_patch_size, vision.temporal_patch_size)
    return QwenVision(
        width=vision.hidden_size,
        depth=vision.depth,
        mlp_width=vision.intermediate_size,
        heads=vision.num_heads,
        output_width=vision.out_hidden_size,
        patch_size=vision.patch_size,
        frames=vision.temporal_patch_size,
        merge=vision.spatial_merge_size,
        window=vision.window_size // vision.patch_size,
        full_attention=tuple(vision.fullatt_block_indexes),
        rope_base=vision.rope_parameters["rope_theta"],
        **_pixel_scale(processor),
    )


def siglip_tower(config: Any, processor: Any) -> SiglipVision:
    vision = config.vision_config
    _require("the activation", vision.hidden_act, "gelu_pytorch_tanh")
    _require("the processor's max_image_size", processor.max_image_size["longest_edge"], vision.image_size)
    return SiglipVision(
        width=vision.hidden_size,
        depth=vision.num_hidden_layers,
        mlp_width=vision.intermediate_size,
        heads=vision.num_attention_heads,
        output_width=config.text_config.hidden_size,
        patch_size=vision.patch_size,
        side=vision.image_size // vision.patch_size,
        merge=config.scale_factor,
        norm_epsilon=vision.layer_norm_eps,
        **_pixel_scale(processor),
    )


def _pixel_scale(processor: Any) -> dict[str, Any]:
    """The processor's rescaling and normalising, as a mean and deviation of pixels from 0 to 1."""
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {
        name: tuple((np.broadcast_to(values, 3) / scale).tolist())
        for name, values in [("pixel_mean", mean), ("pixel_std", std)]
    }


def _require(what: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise UserError(f"{what} {value!r} is not supported; it must be {' or '.join(map(repr, supported))}")


def _frequencies(rope: dict[str, Any], head_size: int) -> np.ndarray:
    _require("the partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] != "llama3":
        return frequencies
    # Llama 3 slows the channels that turn only a few times over its original context.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    limits = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return frequencies * np.interp(turns, limits, [1 / rope["factor"], 1])
