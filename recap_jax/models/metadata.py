"""Everything in a Hugging Face model folder but the weights: reads it into a `Model`, and writes it back."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import transformers

from recap_jax.errors import UserError
from recap_jax.models import architectures, hub, qwen_vision, siglip_vision
from recap_jax.models.chat import Chat
from recap_jax.models.network import Network

# SmolVLM's own files ask for splitting, which is not our default. This key marks a model that was tuned with it.
TUNED_WITH_SPLITTING = "tuned_with_image_splitting"


@dataclasses.dataclass(frozen=True)
class Model:
    folder: Path
    network: Network
    chat: Chat
    context: int  # the longest sequence that the model was made for
    stored_dtype: Any
    placeholder_tokens: tuple[int, ...] = ()  # they stand for images or video, and never belong in a reply
    image_settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # laid over the processor's own


def open_model(
    name: str, dtype: str = "bfloat16", max_pixels: int | None = None, split_images: bool | None = None
) -> Model:
    folder = hub.metadata_folder(name)
    try:
        return _read(folder, jnp.dtype(dtype), max_pixels, split_images)
    except KeyError as error:
        raise UserError(f"cannot open the model {name!r}: its files lack {error}") from error
    except Exception as error:  # `tokenizers` raises a bare one for a damaged file
        raise UserError(f"cannot open the model {name!r}: {' '.join(str(error).split())[:300]}") from error


def write(model: Model, folder: Path, dtype: str | None = None) -> None:
    """Copies the model's files, changed so that other tools resize images and end replies as we do."""
    for file in (file for pattern in hub.METADATA_FILES for file in model.folder.glob(pattern) if file.is_file()):
        shutil.copyfile(file, folder / file.name)

    def save(name: str, content: dict[str, Any]) -> None:
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")

    if images := _json(folder / "preprocessor_config.json"):
        save("preprocessor_config.json", images | model.image_settings)
    if "image_processor" in (processor := _json(folder / "processor_config.json")):
        nested = processor["image_processor"] | model.image_settings
        save("processor_config.json", processor | {"image_processor": nested})
    generation = _json(folder / "generation_config.json")
    if set(_as_list(generation.get("eos_token_id"))) != set(model.chat.stop_tokens):
        save("generation_config.json", generation | {"eos_token_id": model.chat.stop_tokens})
    if dtype:
        config = _json(folder / "config.json")
        for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
            section |= {key: dtype for key in ("dtype", "torch_dtype") if section.get(key)}
        save("config.json", config)


def _read(folder: Path, dtype: Any, max_pixels: int | None, split_images: bool | None) -> Model:
    if (folder / "adapter_config.json").exists():
        raise UserError("it is a PEFT adapter; use its work directory, or a merged export")
    if not (folder / "config.json").exists():
        raise UserError("it has no config.json")
    architectures.check_supported(_json(folder / "config.json"))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text, text_config = architectures.decoder_config(config), config.get_text_config()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "merges.txt")):
        raise UserError("it has no tokenizer.json or other vocabulary")
    if (tokens := max(tokenizer.get_vocab().values()) + 1) > text.vocabulary:
        raise UserError(f"its tokenizer has {tokens} tokens, and its embedding only {text.vocabulary}")
    # A vision model's template belongs to its processor. The tokenizer's may be one for text alone.
    tokenizer.chat_template = _json(folder / "chat_template.json").get("chat_template", tokenizer.chat_template)
    if not tokenizer.chat_template:
        raise UserError("it has no chat template")
    # Only the stop tokens: Qwen's shipped sampling settings are greedy, which would leave GRPO no signal.
    stops = _as_list(_json(folder / "generation_config.json").get("eos_token_id", text_config.eos_token_id))
    stored = jnp.dtype(str(config.dtype or "float32").removeprefix("torch."))
    model = functools.partial(Model, folder, context=text_config.max_position_embeddings, stored_dtype=stored)

    vision: qwen_vision.QwenVision | siglip_vision.SiglipVision
    if config.model_type == "qwen2_5_vl":
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        settings = _limit_pixels(processor, max_pixels)
        vision, placeholders = architectures.qwen_tower(config, processor), qwen_vision.PLACEHOLDERS
    elif config.model_type == "idefics3":
        processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        settings = _choose_splitting(processor, split_images)
        vision, placeholders = architectures.siglip_tower(config, processor), siglip_vision.PLACEHOLDERS
    else:
        return model(Network(text, None, dtype), Chat(tokenizer, stops))

    ids = tuple(tokenizer.added_tokens_encoder[token] for token in placeholders)
    if ids[0] != config.image_token_id:
        raise UserError(f"its tokenizer has {placeholders[0]} at {ids[0]}, and its config at {config.image_token_id}")
    chat = Chat(
        tokenizer,
        stops,
        ids[0],
        functools.partial(vision.encode, processor),
        settings.get("do_image_splitting") is False,
    )
    return model(Network(text, vision, dtype), chat, placeholder_tokens=ids, image_settings=settings)


def _limit_pixels(processor: Any, max_pixels: int | None) -> dict[str, Any]:
    size = processor.size  # of areas, despite their names
    size.longest_edge = most = max_pixels or size.longest_edge
    size.shortest_edge = least = min(size.shortest_edge, most)
    return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}


def _choose_splitting(processor: Any, split: bool | None) -> dict[str, Any]:
    processor.do_image_splitting = getattr(processor, TUNED_WITH_SPLITTING, False) if split is None else split
    return dict.fromkeys(["do_image_splitting", TUNED_WITH_SPLITTING], processor.do_image_splitting)


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file.name} is not a JSON object: {error}") from error


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
