"""What fits on which slice, and a roofline estimate of a step there. It needs the models' configs and no weights.

python experiments/pod_estimates.py
python experiments/pod_estimates.py --against_xla    # compiles for simulated devices, and compares the memory plan
"""

import argparse
import math
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=64 --xla_backend_optimization_level=0"

import abstract_step
import jax
from ml_collections import ConfigDict

from recap_jax import config
from recap_jax.devices import hardware, memory_report, sharding
from recap_jax.devices.hardware import GIB
from recap_jax.models import slots

PROMPT, PATCHES, REPLY = 640, 2048, 256
SLICES = ["v5e-1", "v5e-4", "v5e-8", "v5e-16", "v5e-64", "v6e-1", "v6e-4", "v6e-8", "v5p-8", "h100-1", "h100-4"]
# A v6e chip: bfloat16 operations and memory bytes a second; bytes a second along one mesh axis, and seconds a hop.
OPERATIONS, MEMORY, LINK, HOP = 920e12, 1.6e12, 180e9, 1e-6


def settings(model: str, lora_rank: int = 0, cap: int = 2048) -> ConfigDict:
    c = config.default()
    c.model.name, c.model.lora_rank, c.rollout.max_tokens = model, lora_rank, cap
    return c


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def what_fits(models: dict[str, str]) -> None:
    runs = {
        f"{size} {name}": settings(model, rank, cap)
        for size, model in models.items()
        for name, rank, cap in [("LoRA", 16, 2048), ("full", 0, 2048)]
    }
    row("", "GiB usable", *runs)
    for name in SLICES:
        chips, cells = hardware.named(name), []
        for c in runs.values():
            usage = memory_report.plan(c, abstract_step.recipe_for(c), chips, PROMPT)[1].usage
            peak = max(usage.update, usage.sampling)
            cells.append(f"**{peak / GIB:.1f}**" if peak <= chips.memory else f"no ({peak / GIB:.0f})")
        row(name, f"{chips.memory / GIB:.1f}", *cells)


def roofline(size: str, model: str, count: int) -> None:
    """Nothing overlaps, every unit runs at its peak, and the hosts take no time."""
    c = settings(model)
    recipe = abstract_step.recipe_for(c)
    (data, fsdp, tensor), (execution, budget, _) = memory_report.plan(c, recipe, hardware.named(f"v6e-{count}"), PROMPT)
    text, vision = recipe.network.text, recipe.network.vision
    assert vision
    sizes = {path: math.prod(slot.stacked_shape) for path, slot in slots.of_network(recipe.network).items()}
    tower, layers = (sum(n for path, n in sizes.items() if path.startswith(part)) for part in ("visual.", "decoder."))
    head, groups, replies = text.vocabulary * text.width, c.prompts_per_step / (data * fsdp), 4 * REPLY

    def forward(tokens: int, targets: int) -> float:
        return 2 * groups * (tower * PATCHES + layers * tokens + head * targets) / tensor / OPERATIONS

    def gather(values: float, bytes_each: int) -> float:
        return values / tensor * bytes_each * (fsdp - 1) / fsdp / LINK

    def tensor_sums(tokens: int, patches: int) -> float:
        """Two all-reduces a layer."""
        moved = groups * (text.depth * tokens * text.width + vision.depth * patches * vision.width) * 2
        return (
            2 * (2 * moved / LINK + (text.depth + vision.depth * bool(patches)) * tensor * HOP) * (tensor - 1) / tensor
        )

    heads = text.key_heads if text.key_heads % tensor else text.key_heads / tensor
    cache = groups * (PROMPT + replies) * 2 * text.depth * heads * text.head_size * 2
    sampling = forward(PROMPT, 0) + REPLY * (2 * (layers + head) / tensor + cache) / MEMORY
    sampling_traffic = gather(groups * (tower + layers) + layers + head, 2)
    sampling_traffic += tensor_sums(PROMPT, PATCHES) + REPLY * tensor_sums(4, 0)
    passes, tokens = 3 if execution.keep_projections else 4, PROMPT + replies
    microbatches = math.ceil(groups / budget.rows(math.ceil(groups), tokens))
    updating = passes * forward(tokens, replies) + 28 * sum(sizes.values()) / fsdp / tensor / MEMORY
    update_traffic = microbatches * gather(sum(sizes.values()), 2 + 2 + 4) + (passes - 1) * tensor_sums(tokens, PATCHES)
    parts = sampling, sampling_traffic, updating, update_traffic
    row(size, count, f"{fsdp} x {tensor}", *(f"{part:.2f}" for part in parts), f"**{sum(parts):.2f}**")


def against_xla(models: dict[str, str]) -> None:
    row("", "update: plan", "XLA", "decoding: plan", "XLA")
    for size, name, rank in [("3B", "v5e-1", 16), ("3B", "v5e-8", 0), ("7B", "v6e-16", 0), ("7B", "v5e-64", 0)]:
        c, chips = (
            settings(models[size], rank),
            hardware.named(name)._replace(platform="cpu", has_fused_attention=False),
        )
        shape, (execution, budget, usage) = memory_report.plan(c, abstract_step.recipe_for(c), chips, PROMPT)
        mesh = sharding.make_mesh(jax.devices()[: chips.devices], shape)
        programs = abstract_step.trace(c, mesh, execution, budget, PROMPT, "cpu")
        update, decode = map(abstract_step.compiled_bytes, (programs.update, programs.decode))
        figures = usage.update, update, usage.sampler_weights + usage.cache, decode
        row(f"{size}{' LoRA' * bool(rank)}, mesh {shape}", *(f"{figure / GIB:.1f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--qwen3b", default="Qwen/Qwen2.5-VL-3B-Instruct")
    parser.add_argument("--qwen7b", default="Qwen/Qwen2.5-VL-7B-Instruct")
    parser.add_argument("--against_xla", action="store_true")
    arguments = parser.parse_args()
    models = {"3B": arguments.qwen3b, "7B": arguments.qwen7b}
    if arguments.against_xla:
        return against_xla(models)
    what_fits(models)
    print()
    row("", "chips", "fsdp x tensor", "sampling", "its traffic", "update", "its traffic", "step")
    for size, model in models.items():
        for count in (8, 16, 64, 256):
            roofline(size, model, count)


if __name__ == "__main__":
    main()
