"""The programs of a step at full size, traced on shapes alone, for a mesh that need not exist."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from recap_jax import update
from recap_jax.devices import sharding
from recap_jax.models import slots
from recap_jax.models.inputs import Group, Patches, View, blank_patches, make_prompt
from recap_jax.models.layers import Execution
from recap_jax.objectives import Objective
from recap_jax.rollout import decoding, embedding, sampling
from recap_jax.runs import base_model
from recap_jax.training import packing, plan
from recap_jax.training.state import Batch, Recipe, state_shapes

HYBRID = (*(Objective(f"rl.{k}") for k in range(4)), Objective("ocr.nll", supervised=True))


class Programs(NamedTuple):
    """Each is a `jax.stages.Traced`."""

    update: Any
    tower: Any
    prefill: Any
    decode: Any  # the last stretch, which reaches the cap


def recipe_for(config: ConfigDict, objectives: tuple[Objective, ...] = HYBRID) -> Recipe:
    model, split = base_model.open_model(config.model)
    return dataclasses.replace(plan.recipe_of(config, model, split.tuning, []), objectives=objectives)


def trace(
    config: ConfigDict,
    mesh: Any,
    execution: Execution,
    budget: packing.Budget,
    prompt_tokens: int,
    platform: str,
    objectives: tuple[Objective, ...] = HYBRID,
) -> Programs:
    """Every prompt has the largest image that the config allows, and every completion runs to its cap."""
    recipe = recipe_for(config, objectives)
    recipe = dataclasses.replace(recipe, network=recipe.network.executed(execution))
    network, vision, lanes = recipe.network, recipe.network.vision, sharding.lanes(mesh)
    assert vision
    count = max(config.model.max_pixels // vision.patch_size**2 // vision.patch_unit, 1) * vision.patch_unit
    count = min(count, vision.patch_unit) if vision.patch_unit >= packing.USUAL_CHUNK else count
    tokens, patches = count // vision.merge**2, blank_patches(vision, (count,))
    view = View(patches, np.arange(tokens), (1, tokens), (0, 0), np.zeros((tokens, vision.output_width)))
    prompt = make_prompt([1] + [0] * (prompt_tokens - tokens), [view], image_token=1)

    def placed(tree: Any, placement: Any) -> Any:
        return jax.tree.map(lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), tree, placement)

    def for_all_lanes(tree: Any, axis: int) -> Any:
        def widen(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (*x.shape[:axis], x.shape[axis] * lanes, *x.shape[axis + 1 :])
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding.of_rows(mesh, axis))

        return jax.tree.map(widen, tree)

    size, cap, per_lane = config.rollout.group_size, config.rollout.max_tokens, -(-config.prompts_per_step // lanes)
    trajectory = packing.Trajectory(Group(prompt, [np.zeros(cap, int)] * size), [np.zeros(cap)] * size)
    pixels = not recipe.split.vision_is_frozen
    packed = packing.pack(dict.fromkeys(range(per_lane), trajectory), network, budget, pixels=pixels)
    packed = packed._replace(inputs=for_all_lanes(packed.inputs, 1), targets=for_all_lanes(packed.targets, 1))
    rewards = np.zeros((config.prompts_per_step, size, len(objectives)), np.float32)
    batch = Batch(packed, rewards, rewards[:, 0] > 0, *np.zeros(3, np.float32))
    frozen = jax.tree.map(lambda x: x.update(dtype=network.dtype), slots.shapes(recipe.split.frozen)) or None
    state = state_shapes(recipe, mesh)._replace(frozen=placed(frozen, sharding.of_weights(frozen, mesh)))

    sampler = sampling.Sampler(network, recipe.policy, mesh, size, cap, prompt_tokens)
    program = sampler.program(prompt_tokens, platform)
    request = sampler.request(program, [prompt] * per_lane, np.zeros((per_lane, 3)), per_lane, True)
    *_, before, last = 0, *sampling.stretches(program.prompt_room, program.siblings, cap)

    with jax.set_mesh(mesh) if isinstance(mesh, jax.sharding.Mesh) else jax.sharding.use_abstract_mesh(mesh):
        params = jax.eval_shape(lambda now: recipe.split.join(now.params, now.frozen, network.dtype), state)
        params = placed(params, sharding.of_weights(params, mesh))
        prefill = decoding.prefill.trace(program, params, for_all_lanes(jax.tree.map(lambda x: x[None], request), 0))
        text = {name: part for name, part in params.items() if name != "visual"}
        weights = decoding.laid_out.eval_shape(program, text, mesh)
        weights = placed(weights, sharding.of_weights(weights, mesh, decoding=True))
        progress = prefill.out_info
        if before:
            progress, _ = decoding.decode.eval_shape(program, before, weights, progress, None, 0)
        progress = placed(progress, decoding.placement(progress, mesh))
        views: Patches = for_all_lanes(jax.tree.map(lambda x: x[None], patches), 0)
        return Programs(
            update.compile_update(recipe, mesh).trace(state, batch),
            embedding.run_tower.trace(network, params["visual"], views),
            prefill,
            decoding.decode.trace(program, last, weights, progress, None, jnp.int32(0)),
        )


def compiled_bytes(traced: Any) -> int:
    """The most that a device holds while the program runs, as XLA accounts for it."""
    sizes = traced.lower().compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes
