"""transformers as the reference: small random models, and the same inputs for both sides."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers
from noise import noise
from transformers import initialization

from recap_jax.devices import sharding
from recap_jax.models import hub, metadata, qwen_vision, siglip_vision, slots, weights
from recap_jax.models.inputs import Group, lay_out

TEXT = {
    "vocab_size": 400,  # a few rows more than the tokenizer has, as in Qwen
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "bos_token_id": None,
    "eos_token_id": None,
}
VISION = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_heads": 2,
    "out_hidden_size": 64,
    "fullatt_block_indexes": [1],
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


class ImageOnlyProcessor(transformers.Qwen2_5_VLProcessor):
    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]  # the video processor would need torchvision


class Pair(NamedTuple):
    folder: Path
    reference: Any
    processor: Any
    model: metadata.Model
    params: Any


def make_pair(kind, folder):
    shutil.copytree(hub.TINY, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    if kind == "llama":
        config = transformers.LlamaConfig(**TEXT, rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True)
    elif kind == "qwen2":
        config = transformers.Qwen2Config(**TEXT | {"vocab_size": 384})
    elif kind == "smolvlm":
        config = _small_smolvlm(folder)
    else:
        tiny = transformers.AutoConfig.from_pretrained(hub.TINY)
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        config = transformers.Qwen2_5_VLConfig(
            text_config=TEXT | {"rope_parameters": rope},
            vision_config=VISION,
            tie_word_embeddings=kind == "tied",
            **{f"{key}_token_id": getattr(tiny, f"{key}_token_id") for key in ("image", "video", "vision_start")},
        )
    reference = random_model(config)
    reference.save_pretrained(folder, max_shard_size="200KB" if kind == "untied" else "1GB")
    model = metadata.open_model(str(folder), "float32", split_images=True)
    return Pair(folder, reference, processor_of(folder), model, jax.device_get(load(model.network, folder)))


def random_model(config):
    torch.manual_seed(0)
    with initialization.no_init_weights():
        model = auto_class(config).from_config(config, dtype=torch.float32)
    model.tie_weights()
    for name, value in model.named_parameters():  # zero biases and unit norms would hide bugs
        spread = value[0].numel() ** -0.5 if value.ndim > 1 else 0.2
        value.data.normal_(float(name.endswith("weight") and ("norm" in name or "ln_q" in name)), spread)
    return model.eval()


def auto_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def from_folder(folder, **options):
    model = auto_class(transformers.AutoConfig.from_pretrained(folder))
    loaded, report = model.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return loaded


def _small_smolvlm(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens([*siglip_vision.PLACEHOLDERS, *tiles, "<end_of_utterance>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
        "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 100}, max_image_size={"longest_edge": 50})
    (folder / "preprocessor_config.json").unlink()
    transformers.Idefics3Processor(images, tokenizer, 9, tokenizer.chat_template).save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=vision | {"image_size": 50, "patch_size": 8},  # 2 pixels are left over, as in SmolVLM-2.2B
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )


def inputs_of(network, rows, tokens=None):
    """Rows of prompts, with their pixels in as many chunks as they need."""
    groups = [[Group(prompt) for prompt in row] for row in rows]
    views = [len(view.patches.content) for row in rows for prompt in row for view in prompt.views]
    room = network.room(tokens or len(rows[0][0].tokens), bool(views), patches=max(views, default=0))
    return lay_out(groups, room._replace(chunks=max(map(room.chunks_for, groups))))[0]


def load(network, folder, mesh=None):
    mesh = mesh or sharding.make_mesh(jax.devices()[:1])
    return weights.load(slots.of_network(network), weights.open_checkpoint(network, folder), mesh, np.float32)


def processor_of(folder):
    if json.loads((folder / "config.json").read_text())["model_type"] == "idefics3":
        return transformers.AutoProcessor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return ImageOnlyProcessor(images, tokenizer, chat_template=tokenizer.chat_template)


def encode(processor, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return dict(processor(text=[text], images=images or None, return_tensors="pt"))


def logits(reference, processor, parts, completion=()):
    """One prompt and one completion, as a sequence of their own: [tokens, V]."""
    inputs = encode(processor, parts)
    tail = torch.tensor(np.array([completion], np.int64))
    inputs["input_ids"] = torch.cat([inputs["input_ids"], tail], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    token_types = inputs.pop("mm_token_type_ids", None)  # without them, transformers silently uses 1-D positions
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = torch.cat([token_types, torch.zeros_like(tail)], dim=1)
    if hasattr(reference.model, "rope_deltas"):
        reference.model.rope_deltas = None  # it remembers the last prompt's
    return reference(**inputs, use_cache=False).logits[0]


def logprobs(reference, processor, parts, completion, adjust=lambda logits: logits):
    predictions = logits(reference, processor, parts, completion)[-len(completion) - 1 : -1]
    return adjust(predictions).log_softmax(-1)[range(len(completion)), completion.tolist()]


def by_published_name(reference):
    prefixes = qwen_vision.QwenVision.MODULE_PREFIXES
    return {slots.rename(name, prefixes): value for name, value in reference.named_parameters()}


def assert_same_tensors(network, ours, reference, pick, tolerance=1e-4):
    """Compares a parameter tree with `pick(parameter)` of a torch model, relative to the largest entry."""
    theirs = {name: pick(value) for name, value in by_published_name(reference).items()}
    places = slots.of_network(network)
    ours = {
        name: layer
        for path, value in slots.flatten(jax.device_get(ours)).items()
        for name, layer in zip(places[path].names, [value] if places[path].layers is None else value, strict=True)
    }
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        expected = value.detach().numpy()
        if "vision_model" in name and name.endswith("k_proj.bias") and tolerance:
            continue  # without rotary positions it shifts all scores alike, so its gradient is rounding only
        assert np.abs(expected).max() > 0, name
        np.testing.assert_allclose(ours[name], expected, 0, tolerance * np.abs(expected).max(), err_msg=name)


TEXT_TURNS = [["Only text, and rather more of it than in the next one."], ["Hi"]]
IMAGE_TURNS = [
    [noise(252, 140), "A ragged grid of 5 x 9 tokens."],
    ["Compare ", noise(70, 98), " with ", noise(150, 130), noise(30, 60), "."],
    ["No picture here."],
]
