"""The paper's methods. Each is a small change that applies to any config."""

from collections.abc import Callable

from ml_collections import ConfigDict

from recap_jax import config as settings
from recap_jax import config_files
from recap_jax.errors import UserError, suggestion
from recap_jax.rewards.formats import FORMATS


def recap(c: ConfigDict) -> None:
    c.reweight.scheme = "recap"


def recap_released(c: ConfigDict) -> None:
    c.reweight.scheme = "recap_released"


def reasoning_only(c: ConfigDict) -> None:
    c.reweight.scheme = "fixed"
    for domain in c.domains.values():
        domain.share *= domain.role == "target"


def uniform(c: ConfigDict) -> None:
    c.reweight.scheme, c.mix_by_size = "fixed", False
    for domain in c.domains.values():
        domain.share = float(domain.share > 0)


def propmix(c: ConfigDict) -> None:
    uniform(c)
    c.mix_by_size = True


def coreset(c: ConfigDict) -> None:
    uniform(c)
    c.replay_ratio = 0.5


def lwf(c: ConfigDict) -> None:
    uniform(c)
    c.kl = 0.01


def modomodo(c: ConfigDict) -> None:
    """The searched mixture, with a static factor of 2 on every reward but those for format."""
    if not {name for name, domain in c.domains.items() if domain.share > 0} <= set(c.mixture) <= set(c.domains):
        raise UserError("modomodo needs a share in c.mixture for each of the domains; `recap-jax mixture` finds them")
    c.reweight.scheme, c.mix_by_size = "fixed", False
    for name, domain in c.domains.items():
        rewards = (each if isinstance(each, settings.Reward) else settings.reward(each) for each in domain.rewards)
        domain.rewards = tuple(each._replace(factor=1.0 if each.fn in tuple(FORMATS) else 2.0) for each in rewards)
        domain.share = float(c.mixture.get(name, 0))


METHODS: dict[str, Callable[[ConfigDict], None]] = {
    method.__name__: method
    for method in (recap, recap_released, reasoning_only, uniform, propmix, coreset, lwf, modomodo)
}


def apply(config: ConfigDict, name: str) -> ConfigDict:
    """A copy of the config that follows this method."""
    if name not in METHODS:
        raise UserError(f"there is no method {name!r}; {suggestion(str(name), METHODS)}")
    if config.method and config.method != name:
        raise UserError(f"the config already follows {config.method}, so it cannot follow {name} too")
    METHODS[name](changed := config_files.copy(config))
    with changed.unlocked():
        del changed.method  # or it would be cast to the key's type
        changed.method = settings.AppliedMethod(name)
    return changed
