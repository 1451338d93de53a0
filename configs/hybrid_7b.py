"""The paper's hybrid setting: Qwen2.5-VL-7B, RL on reasoning and boxes, and supervised OCR. See docs/paper.md."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from recap_jax import config, methods


def get_config() -> ConfigDict:
    c = config.default()
    c.model.name = "Qwen/Qwen2.5-VL-7B-Instruct"
    c.steps, c.eval_every = 500, 0

    c.domains.thinklite = config.domain("paper://thinklite", ["accuracy", "think_format"])
    c.domains.refcoco = config.domain("paper://refcoco", ["iou", "answer_format"], role="replay")
    c.domains.ocr = config.domain("paper://ocr_512", supervised=True, role="replay")

    for name in ("mmmu_pro", "mathvista", "mathvision", "mathverse"):
        c.evals[name] = config.benchmark(name, thinking=True, role="target")
    for name in ("lisa", "ai2d", "mmbench", "vizwiz", "ocrbench"):
        c.evals[name] = config.benchmark(name)
    return c


def sweep() -> Iterator[dict[str, Any]]:
    """No MoDoMoDo mixture is published for this setting."""
    return ({"method": method, "seed": seed} for seed in range(3) for method in methods.METHODS if method != "modomodo")
