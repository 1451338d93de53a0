"""RECAP: GRPO with replay and objective reweighting, for vision-language models.

Shapes use one legend throughout:

    B prompts in a step     G completions per prompt   K objectives        W reweighting window
    M microbatches          R rows in a microbatch     T tokens in a row   N image patches in a row
    P prompt tokens         C completion tokens        V vocabulary        L layers
    D model width           H query heads              J key-value heads   E head size
    S keys that a query is scored against
"""

import importlib
import os
import warnings
from typing import Any

# On import, these would point out that torch, a Hub token and notebook widgets are absent. None is needed.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
warnings.filterwarnings("ignore", "IProgress not found")

_COMMANDS = ("check", "evaluate", "sweep", "mixture", "report", "export", "generate", "score", "pack")
_HOMES = {name: f"commands.{name}" for name in _COMMANDS}
_HOMES |= {"train": "trainer", "Generator": "commands.generate", "preferred_dtype": "devices.hardware"}
_MODULES = ("config", "errors", "hosts", "methods", "reweighting")


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and `recap_jax.reweighting` do not pay for the trainer's imports.
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
