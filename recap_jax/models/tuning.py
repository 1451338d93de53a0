"""What trains and what is frozen. Full fine-tuning, freezing and LoRA are three such splits."""

import dataclasses
import fnmatch
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from recap_jax.devices import sharding
from recap_jax.errors import UserError
from recap_jax.models import slots
from recap_jax.models.layers import LORA_DOWN, LORA_UP
from recap_jax.models.network import Network, Params
from recap_jax.models.slots import Slot, Slots


class Tuning(NamedTuple):
    """`config.default` describes these, under `model`."""

    freeze: tuple[str, ...] = ()
    freeze_vision: bool = False
    lora_rank: int = 0
    lora_alpha: float = 32.0

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank


FULL_TUNING = Tuning()


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Two parameter trees. A stack of layers that is partly frozen appears in both."""

    network: Network
    tuning: Tuning
    trained: Slots
    frozen: Slots

    @property
    def vision_is_frozen(self) -> bool:
        return bool(self.network.vision) and not any(path.startswith("visual.") for path in self.trained)

    def join(self, trained: Params, frozen: Params | None, dtype: Any = jnp.float32) -> Params:
        """The parameters as the network reads them."""
        return slots.merge(frozen or {}, self.widen(trained, frozen, dtype))

    def widen(self, trained: Params, frozen: Params | None, dtype: Any = jnp.float32) -> Params:
        """The trained ones as the network reads them. A stack that is partly frozen is put together in `dtype`."""
        held, widened = slots.flatten(frozen or {}), {}
        for path, value in slots.flatten(trained).items():
            if path.endswith(LORA_UP):
                value *= self.tuning.lora_scale
            layers = np.array(self.trained[path].layers)
            if path in held:
                order = np.argsort([*layers, *(self.frozen[path].layers or ())])
                value = jnp.concatenate([value.astype(dtype), held[path].astype(dtype)])[order]
            elif self.tuning.lora_rank and len(layers) < self.network.text.depth:
                value = jnp.zeros((self.network.text.depth, *value.shape[1:]), value.dtype).at[layers].set(value)
            widened[path] = value
        return slots.unflatten(widened)

    def new_adapters(self, seed: int, mesh: Mesh) -> Params:
        """As PEFT starts them: the down projection uniform, and the up projection zero."""

        def start(path: str, slot: Slot) -> np.ndarray:
            bound = slot.shape[-1] ** -0.5 if path.endswith(LORA_DOWN) else 0.0
            rng = np.random.default_rng([seed, zlib.crc32(path.encode())])
            return rng.uniform(-bound, bound, slot.stacked_shape).astype(np.float32)

        adapters = slots.unflatten({path: start(path, slot) for path, slot in self.trained.items()})
        return jax.device_put(adapters, sharding.of_weights(adapters, mesh))


@functools.cache
def split(network: Network, tuning: Tuning) -> Split:
    everything = slots.of_network(network)
    names, held = slots.published_shapes(everything), set()
    for pattern in tuning.freeze:
        if not (matches := fnmatch.filter(names, pattern)):
            examples = f"{min(names)} to {max(names)}"
            raise UserError(f"model.freeze: {pattern!r} matches no tensor. Names run from {examples}; * is a wildcard.")
        held.update(matches)
    if tuning.freeze_vision:
        held.update(name for path, slot in everything.items() if path.startswith("visual.") for name in slot.names)

    trained, frozen = _select(everything, lambda name: name not in held), _select(everything, held.__contains__)
    if tuning.lora_rank:
        trained, frozen = _adapters(trained, tuning.lora_rank), everything
    if not trained:
        raise UserError("model.freeze leaves nothing to train")
    return Split(network, tuning, trained, frozen)


def _select(everything: Slots, wanted: Callable[[str], bool]) -> Slots:
    return {
        path: slot._replace(layers=slot.layers and tuple(i for i in slot.layers if wanted(slot.name.format(i))))
        for path, slot in everything.items()
        if any(map(wanted, slot.names))
    }


def _adapters(candidates: Slots, rank: int) -> Slots:
    """A pair for each matrix in the decoder's layers."""
    adapters = {}
    for path, (name, shape, layers) in candidates.items():
        if path.startswith("decoder.layers.") and len(shape) == 2:
            for role, own_shape in [(LORA_DOWN, (rank, shape[1])), (LORA_UP, (shape[0], rank))]:
                adapters[adapter_name(path, role)] = Slot(adapter_name(name, role), own_shape, layers)
    return adapters


def adapter_name(matrix: str, role: str) -> str:
    return matrix.removesuffix("weight") + role
