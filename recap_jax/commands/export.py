"""Writes a run's model as a Hugging Face folder, or its adapters as a PEFT folder."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from recap_jax import hosts
from recap_jax.errors import UserError
from recap_jax.models import hub, metadata, slots, tensor_files, weights
from recap_jax.runs.saved_run import SavedRun
from recap_jax.runs.storage import local_path
from recap_jax.validation import check_dtype

UNFINISHED = ".unfinished"


class Exported(NamedTuple):
    folder: Path
    step: int
    dtype: str
    merged: bool  # adapters were added into the matrices


def export(
    workdir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    adapter: bool = False,
    dtype: str | None = None,
    step: int | None = None,
    base: str | None = None,
    shard_bytes: int = tensor_files.SHARD_BYTES,
) -> Exported:
    """Writes the model of a checkpoint into a new or empty folder. It needs no accelerator.

    On several hosts, the first one writes.

    Args:
        workdir: The run's work directory.
        out: The folder to write.
        adapter: Write a LoRA run's adapters for PEFT, in place of the merged model.
        dtype: Unset, it is the base model's if that holds every value exactly, and otherwise float32.
        step: The checkpoint; the latest by default.
        base: Where the model that the run started from is now, if it has moved.
        shard_bytes: The largest file, unless one tensor is larger.
    """
    check_dtype(dtype)
    return hosts.leading(lambda: _export(SavedRun(workdir, step, base), local_path(out), adapter, dtype, shard_bytes))


def _export(run: SavedRun, folder: Path, adapter: bool, dtype: str | None, shard_bytes: int) -> Exported:
    merged = bool(run.split.tuning.lora_rank and not adapter)
    if adapter and not run.split.tuning.lora_rank:
        raise UserError("the run has no adapters: it was not trained with model.lora_rank")
    with _filling(folder) as draft:
        if adapter:
            dtype = dtype or "float32"
            _write_adapter(run, draft, dtype)
        else:
            tensors, stored = run.merged(), run.model.stored_dtype.name
            # Where the files are wider than the run computed, the config has other tools compute as it did.
            # A LoRA run never rounds its matrices' sums, and bfloat16 would undo most of a small update.
            computed = dtype or ("float32" if merged else jnp.dtype(run.model.network.dtype).name)
            dtype = dtype or (stored if _fits(tensors, stored) else "float32")
            tensor_files.write(tensors, dtype, draft, shard_bytes)
            metadata.write(run.model, draft, None if dtype == stored else computed)
    return Exported(folder, run.step, dtype, merged)


def _fits(tensors: weights.Tensors, dtype: str) -> bool:
    wider = (tensor.whole() for tensor in tensors.values() if tensor.dtype != jnp.dtype(dtype))
    return all(np.array_equal(values.astype(jnp.dtype(dtype)), values) for values in wider)


def _write_adapter(run: SavedRun, folder: Path, dtype: str) -> None:
    run.base_tensors()  # the adapter names its base, so that must be there and be the right one
    tuning, (name, revision) = run.split.tuning, hub.hub_id(hub.pinned(run.base.name))
    tensors = {
        slots.module_name(run.model.network, name): tensor.whole().astype(jnp.dtype(dtype))
        for name, tensor in run.trained.items()
    }
    named = {f"base_model.model.{name}.weight": value for name, value in tensors.items()}
    tensor_files.write_file(named, folder / "adapter_model.safetensors")
    metadata.write(run.model, folder)
    (folder / "config.json").unlink()  # it would pass the folder off as a whole model
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": tuning.lora_rank,
        "lora_alpha": int(tuning.lora_alpha) if tuning.lora_alpha % 1 == 0 else tuning.lora_alpha,
        # In full, since the vision tower has modules of the same short names.
        "target_modules": sorted({name.rpartition(".")[0] for name in tensors}),
        "bias": "none",
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A place to write, whose files move into `folder` once all are whole."""
    if folder.exists() and (not folder.is_dir() or any(file.name != UNFINISHED for file in folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder; choose another --out")
    draft = folder / UNFINISHED
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in list(draft.iterdir()):
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors writes for the owner alone, whatever the umask
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft)
