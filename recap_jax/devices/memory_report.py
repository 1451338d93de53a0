"""`check --devices`: what each chip would hold, whether that fits, and if not, what would."""

import dataclasses
from collections.abc import Iterator

from ml_collections import ConfigDict

from recap_jax import display
from recap_jax.devices import memory, sharding
from recap_jax.devices.hardware import GIB, Hardware
from recap_jax.errors import UserError
from recap_jax.training.state import Recipe

LORA_RANK = 16
MOST_DOUBLINGS = 8


def show(config: ConfigDict, recipe: Recipe, chips: Hardware, prompt: int) -> None:
    shape, (execution, budget, usage) = plan(config, recipe, chips, prompt)
    axes = " x ".join(f"{size} {axis}" for size, axis in zip(shape, sharding.AXES, strict=True))
    amount = f"{config.microbatches} microbatches" if config.microbatches else f"microbatches of {budget.tokens} tokens"
    display.say(
        "",
        f"Estimated memory on each of {chips.devices} chip(s), as {axes}, for rows of {prompt} tokens and every",
        f"completion at its cap of {config.rollout.max_tokens}; with {amount}, {execution.kernel} attention, and "
        + ("projections kept." if execution.keep_projections else "whole layers recomputed."),
    )
    parts = {name.replace("_", " "): value for name, value in usage._asdict().items()}
    parts |= {"peak in the update": usage.update, "peak in sampling": usage.sampling, "available": chips.memory}
    display.table(["", "GiB"], [[name, f"{value / GIB:.2f}"] for name, value in parts.items()])
    if not fits(config, recipe, chips, prompt):
        remedies = "; or ".join(_remedies(config, recipe, chips, prompt)) or "a smaller model"
        raise UserError(f"the run does not fit. It would with {remedies}.")
    display.say("It fits.")


def plan(config: ConfigDict, recipe: Recipe, chips: Hardware, prompt: int) -> tuple[sharding.Shape, memory.Fit]:
    shape = chips.mesh_shape(recipe.network, config.prompts_per_step, config.mesh)
    return shape, memory.fit(config, recipe, chips, shape, prompt)


def fits(config: ConfigDict, recipe: Recipe, chips: Hardware, prompt: int) -> bool:
    usage = plan(config, recipe, chips, prompt)[1].usage
    return max(usage.update, usage.sampling) <= chips.memory


def _remedies(config: ConfigDict, recipe: Recipe, chips: Hardware, prompt: int) -> Iterator[str]:
    """The least change to each setting that is enough on its own."""

    def changed(settings: dict[str, int | None]) -> ConfigDict:
        other = ConfigDict(config.to_dict())
        other.update_from_flattened_dict(settings)
        return other

    free, factors = dict.fromkeys(f"mesh.{axis}" for axis in sharding.AXES), [2**n for n in range(1, MOST_DOUBLINGS)]
    candidates: list[list[dict[str, int | None]]] = [
        [{"microbatches": None}],
        [free | {"mesh.tensor": size} for size in [1, *factors] if chips.devices // chips.slices % size == 0],
        [{"rollout.max_tokens": n} for factor in factors if (n := config.rollout.max_tokens // factor) >= 128],
        [{"prompts_per_step": n} for factor in factors if (n := config.prompts_per_step // factor)],
    ]
    for ladder in candidates:
        if enough := next((each for each in ladder if fits(changed(each), recipe, chips, prompt)), None):
            key, value = list(enough.items())[-1]
            yield f"{key}={value}" if value else f"{key} unset"
    lora = dataclasses.replace(recipe, tuning=recipe.tuning._replace(lora_rank=LORA_RANK))
    if not recipe.tuning.lora_rank and fits(config, lora, chips, prompt):
        yield f"model.lora_rank={LORA_RANK}"
    larger = (chips._replace(devices=chips.devices * factor) for factor in factors)
    if more := next((each for each in larger if fits(changed(free), recipe, each, prompt)), None):
        yield f"{more.devices} chips"
