"""Builds the embedded model: its tokenizer and config, then its weights through `pretrain_tiny`.

    python experiments/build_tiny.py --workdir runs/tiny

Running it again resumes the pretraining.
"""

import argparse
import shutil
from pathlib import Path

import transformers
from ml_collections import ConfigDict

import recap_jax
from recap_jax import config
from recap_jax.data.sources import open_source
from recap_jax.models import hub

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VOCABULARY = 384
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}{{ '\\n' }}"
    "{% for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def corpus(pretraining: ConfigDict) -> list[str]:
    texts = []
    for name, domain in pretraining.domains.items():
        for row, *_ in map(open_source(domain.source).record, range(300)):
            # OCR answers stay out, so that the model reads letter by letter.
            texts += [
                "user",
                row["prompt"],
                domain.instruction,
                "assistant",
                "" if name == "ocr" else str(row["answer"]),
            ]
    return texts


def write_metadata(folder: Path, pretraining: ConfigDict) -> None:
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        corpus(pretraining), VOCABULARY, new_special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    _, end, vision_start, vision_end, image, video = tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS)
    transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 784, "longest_edge": 401_408},
        image_mean=[0.84] * 3,  # the pictures' background; off-centre pixels make learning to see much slower
        image_std=[1.0] * 3,
    ).save_pretrained(folder)
    transformers.Qwen2_5_VLConfig(
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        text_config={
            "vocab_size": VOCABULARY,
            "hidden_size": 192,
            "intermediate_size": 512,
            "num_hidden_layers": 4,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 6, 6]},
            "bos_token_id": None,
            "eos_token_id": end,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 96,
            "intermediate_size": 256,
            "num_heads": 3,
            "out_hidden_size": 192,
            "window_size": 56,
            "fullatt_block_indexes": [1],
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=vision_start,
        vision_end_token_id=vision_end,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=hub.TINY)
    arguments = parser.parse_args()

    pretraining, draft = config.load("pretrain_tiny"), arguments.workdir / "model"
    if not draft.exists():
        write_metadata(draft, pretraining)
    pretraining.model.name = str(draft)
    recap_jax.train(pretraining, arguments.workdir)
    exported = recap_jax.export(arguments.workdir, arguments.workdir / "export", dtype="bfloat16")
    shutil.copytree(exported.folder, arguments.out, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
