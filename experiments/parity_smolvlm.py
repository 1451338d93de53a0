"""SmolVLM's real weights against transformers: greedy tokens and log-probabilities, in float32 and bfloat16."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import recap_jax

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image.", 32


@torch.no_grad()
def theirs(dtype: torch.dtype, files: list[Path], given: list[list[int]] | None = None) -> list[tuple[list[int], Any]]:
    """Each image's greedy tokens, or else the given ones, with their log-probabilities."""
    processor = transformers.AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    text, replies = processor.apply_chat_template([turn], add_generation_prompt=True), []
    for number, file in enumerate(files):
        inputs = processor(text=[text], images=[Image.open(file)], return_tensors="pt")
        if given:
            tokens, ids = given[number], torch.cat([inputs["input_ids"], torch.tensor([given[number][:-1]])], dim=1)
            logits = model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -len(tokens) :]
        else:
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            output = model.generate(**inputs, max_new_tokens=TOKENS, **options)
            tokens, logits = output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(output.logits)
        replies.append((tokens, logits.float().log_softmax(-1)[range(len(tokens)), tokens].numpy()))
    return replies


def ours(dtype: str, files: list[Path]) -> list[tuple[list[int], Any]]:
    replies = recap_jax.generate(MODEL, [PROMPT] * len(files), files, max_tokens=TOKENS, dtype=dtype)
    return [(reply.tokens, np.array(reply.logprobs)) for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    files = parser.parse_args().images
    exact = theirs(torch.float32, files)
    sides = {"ours, float32": ours("float32", files), "ours, bfloat16": ours("bfloat16", files)}
    for name, replies in (sides | {"transformers, bfloat16": theirs(torch.bfloat16, files)}).items():
        same = [a == b for (a, _), (b, _) in zip(replies, exact, strict=True)]
        truth = exact if all(same) else theirs(torch.float32, files, [tokens for tokens, _ in replies])
        gaps = np.abs(np.concatenate([a - b for (_, a), (_, b) in zip(replies, truth, strict=True)]))
        print(f"{name}: {sum(same)} of {len(same)} replies equal; gap mean {gaps.mean():.1e}, most {gaps.max():.1e}")


if __name__ == "__main__":
    main()
