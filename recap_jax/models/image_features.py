"""The vision tower inside a differentiated pass, at a cost that follows the real images.

It runs over the rows' chunks of patches, and stops after the last one in use. Autodiff cannot reverse a loop of
unknown length, so the backward pass is a second such loop. The forward one is skipped where sampling has already
computed the features with the same weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from recap_jax.devices import sharding
from recap_jax.models.inputs import Images


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def of_rows(vision: Any, params: Any, images: Images) -> jax.Array:
    """The tower's output at each image token, [R, T, D]."""

    def add_chunk(index: jax.Array, features: jax.Array) -> jax.Array:
        return features + _chunk(vision, images, index, params)

    current = jnp.all(images.current)
    known = jnp.where(current, images.features, 0)
    return jax.lax.fori_loop(0, jnp.where(current, 0, _chunk_count(vision, images)), add_chunk, known)


def _forward(vision: Any, params: Any, images: Images) -> tuple[jax.Array, Any]:
    return of_rows(vision, params, images), (params, images)


def _backward(vision: Any, saved: Any, cotangent: jax.Array) -> tuple[Any, None]:
    params, images = saved

    def add_chunk(index: jax.Array, _: None) -> None:
        pull_back: Any = jax.vjp(functools.partial(_chunk, vision, images, index), params)[1]
        pull_back.with_refs(sums)(cotangent)

    sums = jax.tree.map(jax.new_ref, sharding.like_weights(jax.tree.map(jnp.zeros_like, params)))
    jax.lax.fori_loop(0, _chunk_count(vision, images), add_chunk, None)
    return jax.tree.map(jax.freeze, sums), None


of_rows.defvjp(_forward, _backward)


def _chunk(vision: Any, images: Images, index: jax.Array, params: Any) -> jax.Array:
    """One chunk's features at their tokens, and zeros elsewhere."""
    patches = jax.tree.map(lambda x: jnp.asarray(x)[:, index], images.patches)
    outputs = vision.tower(images.features.dtype).apply({"params": params}, patches)
    chunk, place = jnp.divmod(images.outputs[..., None], outputs.shape[1])
    return jnp.where(chunk == index, jnp.take_along_axis(outputs, place, axis=1), 0)


def _chunk_count(vision: Any, images: Images) -> jax.Array:
    assert images.patches
    return images.outputs.max() // (images.patches.content.shape[2] // vision.merge**2) + 1
