"""The paper's RLVR-only setting: Qwen2.5-VL-3B, four domains and eight objectives. docs/paper.md lists our choices."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from recap_jax import config, methods


def get_config() -> ConfigDict:
    c = config.default()
    c.model.name = "Qwen/Qwen2.5-VL-3B-Instruct"
    c.steps, c.eval_every = 328, 0

    c.domains.lisa = config.domain("paper://lisa_train", ["iou_50", "think_format"], role="replay")
    for name, source in [("geoqav", "geoqav"), ("sat", "sat_train"), ("scienceqa", "scienceqa_train")]:
        c.domains[name] = config.domain(f"paper://{source}", ["accuracy", "think_format"])
    c.mixture = config.mixture({"lisa": 0.3045, "geoqav": 0.2024, "sat": 0.2117, "scienceqa": 0.2814})  # as published

    for name in ("sat", "scienceqa", "mathvista"):
        c.evals[name] = config.benchmark(name, thinking=True, role="target")
    for name in ("chartqa", "infovqa", "mmmu"):
        c.evals[name] = config.benchmark(name, thinking=True)
    return c


def sweep() -> Iterator[dict[str, Any]]:
    return ({"method": method, "seed": seed} for seed in range(3) for method in methods.METHODS)
