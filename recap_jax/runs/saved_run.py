"""A work directory's trained model, opened without the config file or any of the user's code."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from recap_jax.errors import UserError
from recap_jax.models import weights
from recap_jax.models.layers import LORA_DOWN, LORA_UP
from recap_jax.models.network import Params
from recap_jax.models.tensor_files import Tensor
from recap_jax.models.tuning import adapter_name
from recap_jax.runs import base_model, checkpoints, run_file, storage


class SavedRun:
    def __init__(
        self,
        workdir: str | os.PathLike[str] | storage.Folder,
        step: int | None = None,
        base: str | None = None,
        **changes: Any,
    ) -> None:
        """`base` says where the starting model is now, and `changes` replace settings of `config.model`."""
        self._folder = folder = storage.open_folder(workdir)
        if not (run := run_file.read(folder.path)):
            raise UserError(f"{folder} is not a work directory: it has no {run_file.NAME} from recap-jax")
        steps = checkpoints.saved_steps(folder.direct("checkpoints"))
        if not steps or step not in (None, *steps):
            raise UserError(
                f"{folder} has checkpoints of steps {steps} only" if steps else f"{folder} has no checkpoint"
            )
        self.step = steps[-1] if step is None else step
        self.base = base_model.Base(base or run["base"]["name"], run["base"]["sha256"])
        self.settings = ConfigDict(run["config"])
        with _base_needed():
            self.model, self.split = base_model.open_model(
                run["config"]["model"], folder.path, name=self.base.name, **changes
            )
        self._checkpoint = folder.direct(f"checkpoints/{self.step}")
        self._recent: dict[str, np.ndarray] = {}
        if checkpoints.parameter_shapes(self._checkpoint) != {
            p: s.stacked_shape for p, s in self.split.trained.items()
        }:
            raise UserError(f"{self._checkpoint} is not a checkpoint of {self.base.name}")

    @functools.cached_property
    def trained(self) -> weights.Tensors:
        def rows(path: str, layer: Any, wanted: slice) -> np.ndarray:
            if path not in self._recent:
                if not self.split.tuning.lora_rank:  # tensors are asked for parameter by parameter, so one is enough
                    self._recent.clear()
                self._recent[path] = checkpoints.read_parameter(self._checkpoint, path)
            return self._recent[path][layer][wanted]

        return {
            name: Tensor(slot.shape, np.float32, functools.partial(rows, path, ... if slot.layers is None else index))
            for path, slot in self.split.trained.items()
            for index, name in enumerate(slot.names)
        }

    @functools.cached_property
    def frozen(self) -> weights.Tensors:
        return self.base_tensors() if self.split.frozen else {}

    def base_tensors(self) -> weights.Tensors:
        with _base_needed():
            return self.base.tensors(self.model.network)

    def merged(self) -> weights.Tensors:
        """The whole model's tensors, with any adapters added into their matrices."""
        if not self.split.tuning.lora_rank:
            return {**self.trained, **{name: t for name, t in self.frozen.items() if name not in self.trained}}

        def rows(name: str, wanted: slice) -> np.ndarray:
            up, down = (self.trained[adapter_name(name, role)].whole() for role in (LORA_UP, LORA_DOWN))
            matrix, change = self.frozen[name].rows(wanted), self.split.tuning.lora_scale * up[wanted] @ down
            return np.where(change == 0, matrix, matrix + change)  # adding zero would turn -0.0 into 0.0

        return {
            name: Tensor(self.frozen[name].shape, np.float32, functools.partial(rows, name))
            if adapter_name(name, LORA_UP) in self.trained
            else self.frozen[name]
            for slot in self.split.frozen.values()
            for name in slot.names
        }

    def params(self, mesh: Mesh) -> Params:
        """As the run itself computes with them."""
        network, split = self.model.network, self.split
        trained = weights.load(split.trained, self.trained, mesh, np.float32 if split.frozen else network.dtype)
        return split.join(trained, weights.load_frozen(network, split.frozen, self.frozen, mesh), network.dtype)


@contextlib.contextmanager
def _base_needed() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}. If the run's base model has moved, say where to with --base.") from error
