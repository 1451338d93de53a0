"""Folders of safetensors shards, read a few rows at a time and written a shard at a time."""

import concurrent.futures
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from recap_jax import progress
from recap_jax.errors import UserError

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
SHARD_BYTES = 2 * 10**9


class Tensor(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: Any
    rows: Callable[[slice], np.ndarray]

    def whole(self) -> np.ndarray:
        return self.rows(slice(0, self.shape[0]))


def read(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in _shards(folder):
        try:
            with safetensors.safe_open(shard, framework="numpy") as file:
                headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                described = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in headers.items()}
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"cannot read the weights in {shard}, which is cut off or damaged: {error}") from error
        for name, (shape, dtype) in described.items():
            if dtype not in FLOAT_TYPES:
                raise UserError(f"{shard}: {name} is {dtype}, and quantised weights are not supported")
            if name in tensors:
                raise UserError(f"{folder}: two shards hold {name}")
            tensors[name] = Tensor(shape, FLOAT_TYPES[dtype], functools.partial(_read_rows, shard, name))
    return tensors


def digest(folder: Path) -> str:
    shards = _shards(folder)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        versions = [(status.st_ino, status.st_ctime_ns, status.st_size) for status in map(Path.stat, shards)]
        return hashlib.sha256(b"".join(pool.map(_file_digest, shards, versions))).hexdigest()


def write(tensors: Mapping[str, Tensor], dtype: Any, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Numbered shards with their index, or one file if everything fits in it."""
    dtype = jnp.dtype(dtype)
    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: math.prod(tensor.shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    with progress.shown("writing shards", len(split.filename_to_tensors)) as advance:
        for file, names in split.filename_to_tensors.items():
            write_file({name: tensors[name].whole().astype(dtype) for name in names}, folder / file)
            advance()
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")


def write_file(tensors: dict[str, np.ndarray], file: Path) -> None:
    contiguous = {name: np.ascontiguousarray(value) for name, value in tensors.items()}  # it ignores strides
    try:
        safetensors.numpy.save_file(contiguous, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"cannot write {file}: {error}") from error


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():  # transformers also prefers it to an index
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).exists():
        raise UserError(f"{folder} has no {SINGLE_FILE} or index of shards. Pickled weights (.bin, .pt) are not read.")
    try:
        shards = [folder / name for name in sorted({*json.loads((folder / INDEX).read_bytes())["weight_map"].values()})]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / INDEX} is not an index of shards: {error!r}") from error
    for shard in shards:
        if not shard.exists():
            raise UserError(f"the shard {shard} is missing")
    return shards


@functools.cache
def _file_digest(shard: Path, version: tuple[int, ...]) -> bytes:
    with shard.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _read_rows(shard: Path, name: str, rows: slice) -> np.ndarray:
    # Opened anew each time, because the pages read from a mapped file stay in memory until it is closed.
    with safetensors.safe_open(shard, framework="numpy") as file:
        return file.get_slice(name)[rows]
