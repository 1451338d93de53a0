"""What the update takes: the recipe that is compiled into it, the state that it changes, and a batch."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from recap_jax import objectives, reweighting
from recap_jax.devices import sharding
from recap_jax.models import slots
from recap_jax.models.inputs import Array
from recap_jax.models.network import Network, Params
from recap_jax.models.tuning import FULL_TUNING, Split, Tuning, split
from recap_jax.rollout.policy import Policy
from recap_jax.training.packing import Microbatches


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is compiled into the step. `config.default` describes the settings."""

    network: Network
    policy: Policy
    objectives: tuple[objectives.Objective, ...]
    scheme: str = "recap"
    window: int = 10
    advantage: str = "per_reward"
    kl: float = 0.0
    clip: float = 0.2
    updates_per_rollout: int = 1
    max_grad_norm: float = 1.0
    weight_decay: float = 0.0
    adam: tuple[float, float, float] = (0.9, 0.999, 1e-8)
    tuning: Tuning = FULL_TUNING

    @property
    def split(self) -> Split:
        return split(self.network, self.tuning)

    @property
    def names(self) -> list[str]:
        return [objective.name for objective in self.objectives]

    @property
    def supervised(self) -> list[bool]:
        return [objective.supervised for objective in self.objectives]

    def optimizer(self, learning_rate: Array, grad_norm: Array = 0.0) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale(self.max_grad_norm / jnp.maximum(grad_norm, self.max_grad_norm)),
            optax.adamw(learning_rate, *self.adam, weight_decay=self.weight_decay),
        )

    def reweighter(self, **numbers: Array) -> reweighting.Reweighter:
        factors = [objective.factor for objective in self.objectives]
        return reweighting.reweighter(
            self.supervised, scheme=self.scheme, window=self.window, factors=factors, **numbers
        )


class TrainState(NamedTuple):
    params: Params  # those that train, in float32
    optimizer: optax.OptState
    history: reweighting.History
    reference: Params | None  # their starting values in the compute dtype, kept only for KL without LoRA
    frozen: Params | None = None  # the rest, which checkpoints leave out


class Batch(NamedTuple):
    microbatches: Microbatches
    rewards: Array  # [B, G, K], NaN where unscored
    membership: Array  # [B, K] the objectives of each prompt's domain
    # Scalars that travel as data, so that runs which differ only in them share one compilation.
    learning_rate: Array
    temperature: Array
    alpha: Array


def _new_state(recipe: Recipe, params: Params) -> TrainState:
    reference = optax.tree.cast(params, recipe.network.dtype) if recipe.kl and not recipe.tuning.lora_rank else None
    return TrainState(params, recipe.optimizer(0.0).init(params), recipe.reweighter().init(), reference)


@functools.cache
def state_shapes(recipe: Recipe, mesh: sharding.AnyMesh) -> TrainState:
    """The shapes, dtypes and shardings of what a checkpoint holds, without allocating it."""
    shapes = jax.eval_shape(functools.partial(_new_state, recipe), slots.shapes(recipe.split.trained))
    return jax.tree.map(lambda x, to: x.update(sharding=to), shapes, sharding.of_weights(shapes, mesh))


def initial_state(recipe: Recipe, params: Params, mesh: Mesh, frozen: Params | None = None) -> TrainState:
    """A fresh optimizer and empty buffers around `params`, which it consumes."""
    placement = sharding.of_weights(state_shapes(recipe, mesh), mesh)
    state = jax.jit(_new_state, static_argnums=0, donate_argnums=1, out_shardings=placement)(recipe, params)
    return state._replace(frozen=frozen)
