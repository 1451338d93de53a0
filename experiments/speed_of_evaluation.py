"""`eval` against batched `generate` in transformers, on the same rows, greedily and in the same dtype."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark import ALLOCATOR
from measuring import in_fresh_process

import recap_jax
from recap_jax import config


def make_config(arguments: argparse.Namespace) -> Any:
    c = config.default()
    c.model.name, c.model.dtype, c.rollout.max_tokens = arguments.model, arguments.dtype, arguments.max_tokens
    c.evals.rows = config.evaluation(arguments.rows, max_rows=arguments.count, schema=arguments.schema)
    return c


def ours(arguments: argparse.Namespace) -> str:
    from recap_jax.evaluation import store

    runs = []
    for _ in range(2):  # a run evaluates many times, and compiles once
        with tempfile.TemporaryDirectory() as folder:
            [result] = recap_jax.evaluate(make_config(arguments), folder)
            tokens = [prediction["tokens"] for prediction in store.stores(Path(folder))[0].predictions(0)]
        runs.append(result.seconds)
    return f"ours: {runs[1]:.1f} s, or {runs[0]:.1f} s with compiling; {summary(tokens)}"


def theirs(arguments: argparse.Namespace, batch_size: int) -> str:
    """Sorted by length, which is how lmms-eval batches too."""
    import torch
    import transformers

    from recap_jax.data import images
    from recap_jax.data.from_config import evaluation_sets

    [domain] = evaluation_sets(make_config(arguments))
    rows = sorted(map(domain.row, range(domain.source.size)), key=lambda row: len(row.prompt))
    sees = hasattr(transformers.AutoConfig.from_pretrained(arguments.model), "vision_config")
    processor = transformers.AutoProcessor.from_pretrained(
        arguments.model, padding_side="left", do_image_splitting=False
    )
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, tokens = auto.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype)), []

    def content(row: Any) -> Any:
        parts = row.conversation(images.decode(row.images), "")[-1].parts
        typed = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
        return typed if sees else row.prompt

    start = time.perf_counter()
    for first in range(0, len(rows), batch_size):
        chats = [[{"role": "user", "content": content(row)}] for row in rows[first : first + batch_size]]
        options = {"tokenize": True, "padding": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chats, add_generation_prompt=True, **options)
        output = model.generate(**inputs, max_new_tokens=arguments.max_tokens, do_sample=False)
        stop = model.generation_config.eos_token_id
        for reply in output[:, inputs["input_ids"].shape[1] :].tolist():
            tokens.append(reply.index(stop) + 1 if stop in reply else len(reply))
    return f"transformers, batches of {batch_size}: {time.perf_counter() - start:.1f} s; {summary(tokens)}"


def summary(tokens: list[int]) -> str:
    return f"{sum(tokens)} tokens, median {sorted(tokens)[len(tokens) // 2]}, longest {max(tokens)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--schema", default="")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--max_tokens", type=int, default=256)
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[8, 16, 64])
    arguments = parser.parse_args()
    os.environ |= ALLOCATOR
    print(in_fresh_process(ours, arguments), flush=True)
    for batch_size in arguments.batch_sizes:
        print(in_fresh_process(theirs, arguments, batch_size), flush=True)


if __name__ == "__main__":
    main()
