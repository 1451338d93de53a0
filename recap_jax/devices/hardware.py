"""The devices at hand, or a slice that is only named, and the mesh and the kernel that suit them."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from ml_collections import ConfigDict

from recap_jax import hosts
from recap_jax.data import locations
from recap_jax.devices import sharding
from recap_jax.errors import UserError
from recap_jax.models import slots
from recap_jax.models.network import Network
from recap_jax.runs import storage

GIB = 2**30
# Platform, GiB a chip, and how many of the count in a slice's name make one chip.
CHIPS = {
    "v4": ("tpu", 32, 2),
    "v5e": ("tpu", 16, 1),
    "v5litepod": ("tpu", 16, 1),
    "v5p": ("tpu", 95, 2),
    "v6e": ("tpu", 32, 1),
    "h100": ("gpu", 80, 1),
    "h200": ("gpu", 140, 1),
}
USABLE = {"tpu": 0.97, "gpu": 0.9}  # the share that the command allocates
DECODING_SHARE = 0.4  # of a chip, the most that its part of the sampler's weights should take
CACHE_BYTES = 2 * GIB


class Hardware(NamedTuple):
    platform: str
    devices: int
    slices: int
    memory: float  # usable bytes on each
    has_fused_attention: bool = True

    def kernel(self, network: Network, choice: str = "auto") -> str:
        """The fused kernels round as bfloat16 does, so float32 runs do without."""
        if choice == "xla" or network.dtype != jnp.bfloat16 or not self.has_fused_attention:
            return "xla"
        suits_cudnn = all(size <= 128 and size % 8 == 0 for size in network.head_sizes)
        return "splash" if self.platform == "tpu" else "cudnn" if suits_cudnn else "xla"

    def mesh_shape(self, network: Network, prompts: int, wishes: Any = ()) -> sharding.Shape:
        text = (slot for path, slot in slots.of_network(network).items() if not path.startswith("visual."))
        copy = sum(math.prod(slot.stacked_shape) for slot in text) * jnp.dtype(network.dtype).itemsize
        least = math.ceil(copy / (DECODING_SHARE * self.memory))
        return sharding.mesh_shape(self.devices, self.slices, network.text.width, prompts, least, **dict(wishes))


def named(name: str) -> Hardware:
    """As Google names slices, such as v5e-64, or 2xv5e-256 for two of them."""
    found = re.fullmatch(r"(?:([1-9]\d*)x)?(\w+)-([1-9]\d{0,4})", name.lower())
    if not found or found[2] not in CHIPS or int(found[3]) % CHIPS[found[2]][2]:
        raise UserError(f"devices must look like v5e-64 or 2xv5e-256, with one of {', '.join(CHIPS)}; not {name!r}")
    slices, (platform, gib, cores) = int(found[1] or 1), CHIPS[found[2]]
    return Hardware(platform, slices * int(found[3]) // cores, slices, gib * GIB * USABLE[platform])


def at_hand(devices: Sequence[jax.Device] | None = None) -> Hardware:
    devices = devices or jax.devices()
    own = [device for device in devices if device.process_index == hosts.index()]
    if own[0].platform == "cpu":
        memory, fused = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / len(own), False
    else:
        memory = (own[0].memory_stats() or {}).get("bytes_limit") or 16 * GIB
        is_cuda = "cuda" in own[0].client.platform_version.lower()
        fused = own[0].platform == "tpu" or (is_cuda and float(own[0].compute_capability) >= 8)
    return Hardware(own[0].platform, len(devices), sharding.slice_count(devices), min(hosts.gather(memory)), fused)


def preferred_dtype(devices: Sequence[jax.Device] | None = None) -> str:
    """For `model.dtype` in a notebook: float32 on CPUs and on GPUs before Ampere, such as the T4, and else bfloat16.

    It starts JAX, which a config file must not do: on a cluster, the hosts join up first.
    """
    return "bfloat16" if at_hand(devices).has_fused_attention else "float32"


def mesh_for(config: ConfigDict, network: Network) -> jax.sharding.Mesh:
    return sharding.make_mesh(shape=at_hand().mesh_shape(network, config.prompts_per_step, config.mesh))


def keep_compilations(folder: storage.Folder | None = None) -> None:
    """In the user's cache. A run that may resume on other machines keeps them in its own folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        if folder and (hosts.count() > 1 or isinstance(folder, storage.BucketFolder)):
            place: Any = folder.direct("compilations")
        else:
            place = locations.cache_folder() / "compilations"
            if not os.access(next(each for each in [place, *place.parents] if each.exists()), os.W_OK):
                return
            for entry in place.glob("*-cache"):  # one that a kill cut short has no such twin, and JAX never mends it
                if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                    entry.unlink(missing_ok=True)
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.set_cache_dir(str(place))
        compilation_cache.reset_cache()
