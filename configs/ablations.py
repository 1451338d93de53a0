"""The paper's ablations of alpha, T and W, one at a time, on `hybrid_7b`."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from recap_jax import config

CHANGES: list[dict[str, Any]] = [
    {},
    {"reweight.alpha": 0.25},
    {"reweight.alpha": 0.75},
    {"reweight.temperature": 1.0},
    {"reweight.window": 50},
]


def get_config() -> ConfigDict:
    return config.load("hybrid_7b")


def sweep() -> Iterator[dict[str, Any]]:
    return ({"method": "recap", "seed": seed, **change} for seed in range(3) for change in CHANGES)
