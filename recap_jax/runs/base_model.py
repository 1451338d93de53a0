"""The model that a run started from. Checkpoints hold only what trains, and the rest comes from here."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from recap_jax.errors import UserError
from recap_jax.models import hub, metadata, slots, tensor_files, weights
from recap_jax.models.metadata import Model
from recap_jax.models.network import Network, Params
from recap_jax.models.tuning import Split, Tuning, split

METADATA = "base_metadata"  # the work directory's copy of the model's config, tokenizer and processor


class Base(NamedTuple):
    name: str  # pinned
    sha256: str | None  # of its weights; unknown for random ones, and in format 1

    def tensors(self, network: Network) -> weights.Tensors:
        folder = hub.weights_folder(self.name)
        if self.sha256 and tensor_files.digest(folder) != self.sha256:
            raise UserError(f"the weights of {self.name} are not those that the run started from")
        return weights.open_checkpoint(network, folder)

    def is_at(self, name: str) -> bool:
        """Whether these are the same weights, moved to a folder."""
        return bool(self.sha256 and (folder := hub.local_folder(name)) and tensor_files.digest(folder) == self.sha256)

    def params(self, config: ConfigDict, model: Model, mesh: Mesh) -> Params:
        """For evaluation."""
        if config.model.from_scratch:
            return weights.random(model.network, config.seed, mesh)
        return weights.load_frozen(model.network, slots.of_network(model.network), self.tensors(model.network), mesh)

    def trained(self, config: ConfigDict, split: Split, mesh: Mesh) -> Params:
        """The starting values of the weights that train."""
        if config.model.from_scratch:
            return weights.random(split.network, config.seed, mesh)
        if split.tuning.lora_rank:
            return split.new_adapters(config.seed, mesh)
        return weights.load(split.trained, self.tensors(split.network), mesh, np.float32)

    def frozen(self, split: Split, mesh: Mesh) -> Params | None:
        if not split.frozen:
            return None
        return weights.load_frozen(split.network, split.frozen, self.tensors(split.network), mesh)


def identify(settings: ConfigDict, saved_run: dict[str, Any] | None) -> Base:
    """A resumed run keeps its Hub commit, and follows `model.name` to a folder that has moved with the project."""
    saved, folder = saved_run and Base(**saved_run["base"]), hub.local_folder(settings.name)
    comparable = saved and saved.sha256 and folder and any(folder.glob("*.safetensors"))
    if saved_run and saved and saved_run["config"]["model"]["name"] == settings.name and not comparable:
        return saved._replace(name=hub.pinned(settings.name)) if folder else saved
    name = hub.pinned(settings.name)
    return Base(name, None if settings.from_scratch else tensor_files.digest(hub.weights_folder(name)))


def open_model(settings: Any, workdir: Path | None = None, **changes: Any) -> tuple[Model, Split]:
    """The model of `config.model`, from the work directory's copy if there is one, and what trains in it."""
    settings = {**settings, **changes}
    name = str(workdir / METADATA) if workdir and (workdir / METADATA).is_dir() else settings["name"]
    model = metadata.open_model(name, settings["dtype"], settings["max_pixels"], settings["split_images"])
    tuning = Tuning(tuple(settings["freeze"]), settings["freeze_vision"], settings["lora_rank"], settings["lora_alpha"])
    return model, split(model.network, tuning)


def keep_metadata(model: Model, workdir: Path) -> None:
    if model.folder != workdir / METADATA:
        shutil.rmtree(workdir / METADATA, ignore_errors=True)
        (draft := workdir / f"{METADATA}.tmp").mkdir(exist_ok=True)
        metadata.write(model, draft)
        draft.rename(workdir / METADATA)
