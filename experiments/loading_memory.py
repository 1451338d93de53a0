"""Time and host memory for loading a model of over 2 GB, exporting a LoRA run of it, and saving a train state."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from measuring import in_fresh_process, resident_bytes

import recap_jax
from recap_jax import config
from recap_jax.devices import sharding
from recap_jax.models import hub, metadata, slots, tensor_files, weights
from recap_jax.objectives import Objective
from recap_jax.rollout.policy import Policy
from recap_jax.runs.checkpoints import Checkpoints
from recap_jax.training.state import Recipe, initial_state

# Of Qwen2.5-VL-3B's decoder, which has 36 layers.
WIDTHS = {"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 11_008}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 2, "tie_word_embeddings": True}


def write_model(folder: Path, layers: int = 10) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(hub.TINY, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    settings = {"model_type": "qwen2", "dtype": "bfloat16", "num_hidden_layers": layers, **WIDTHS, **HEADS}
    (folder / "config.json").write_text(json.dumps(settings))
    shapes = slots.published_shapes(slots.of_network(metadata.open_model(str(folder)).network))
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)

    def tensor(shape: tuple[int, ...]) -> tensor_files.Tensor:
        return tensor_files.Tensor(shape, values.dtype, lambda rows: np.resize(values, shape)[rows])

    tensor_files.write({name: tensor(shape) for name, shape in shapes.items()}, values.dtype, folder)


def load(folder: Path, dtype: str) -> str:
    network, mesh = metadata.open_model(str(folder)).network, sharding.make_mesh()
    wanted, before, start = slots.of_network(network), resident_bytes(), time.perf_counter()
    params = weights.load(wanted, weights.open_checkpoint(network, folder), mesh, jnp.dtype(dtype))
    size, peak = sum(leaf.nbytes for leaf in jax.tree.leaves(params)), resident_bytes(peak=True) - before
    return (
        f"load as {dtype}: {time.perf_counter() - start:.1f} s, {size / 1e9:.2f} GB, peak {peak / size:.2f} times that"
    )


def train(folder: Path) -> str:
    c = config.default()
    c.model.name, c.model.lora_rank, c.steps, c.prompts_per_step, c.report = str(folder / "model"), 8, 1, 1, False
    c.domains.text = config.domain([{"prompt": "Hello", "answer": "Hi"}], supervised=True)
    recap_jax.train(c, folder / "run")
    return f"one LoRA step: peak {resident_bytes(peak=True) / 1e9:.2f} GB"


def save(folder: Path) -> str:
    network, mesh = metadata.open_model(str(folder / "model")).network, sharding.make_mesh()
    tensors = weights.open_checkpoint(network, folder / "model")
    params = weights.load(slots.of_network(network), tensors, mesh, "float32")
    state = initial_state(Recipe(network, Policy((), 1), (Objective("text.nll"),)), params, mesh)
    saver = Checkpoints(epath.Path(folder / "checkpoints"), ["text.nll"], keep=1)
    size, start = sum(leaf.nbytes for leaf in jax.tree.leaves(jax.block_until_ready(state))), time.perf_counter()
    saver.save(1, state)
    waited = time.perf_counter() - start
    saver.close()
    return (
        f"checkpoint of {size / 1e9:.1f} GB: training waits {waited:.1f} s, whole after "
        f"{time.perf_counter() - start:.1f} s, peak {resident_bytes(peak=True) / 1e9:.1f} GB"
    )


def export(folder: Path) -> str:
    start = time.perf_counter()
    out = recap_jax.export(folder / "run", folder / "out").folder
    size, peak = sum(file.stat().st_size for file in out.iterdir()), resident_bytes(peak=True)
    return f"merged export: {time.perf_counter() - start:.1f} s, {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_fresh_process(write_model, folder / "model")
        for dtype in ("float32", "bfloat16"):
            print(in_fresh_process(load, folder / "model", dtype))
        print(in_fresh_process(train, folder))
        print(in_fresh_process(export, folder))
        in_fresh_process(write_model, folder / "model", 2)  # so that two copies of its train state fit in 24 GB
        print(in_fresh_process(save, folder))


if __name__ == "__main__":
    main()
