"""The losses and signals of the K objectives. Arrays in, arrays out.

An objective is one (domain, reward) pair or one supervised domain. Rewards are [B, G, K], with NaN
where a completion was not scored: the objective is another domain's, or the reward returned None.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

ADVANTAGES = ("per_reward", "summed")
STD_EPSILON = 1e-4


class Objective(NamedTuple):
    name: str  # <domain>.<reward> or <domain>.nll
    supervised: bool = False
    range: tuple[float, float] = (0.0, 1.0)
    factor: float = 1.0


class LossTerms(NamedTuple):
    """How much each prompt counts in each term. Summed advantages have one GRPO term in place of K."""

    advantages: jax.Array  # [B, G, K]
    grpo_scale: jax.Array  # [B, K]
    nll_scale: jax.Array  # [B]


def reward_signals(rewards: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Each objective's mean reward, mapped from its declared range onto [0, 1]; NaN if it has none.

    The paper calls the signal a loss, but on-policy the surrogate's value is zero up to rounding.
    """
    return (jnp.nanmean(rewards, axis=(0, 1)) - low) / (high - low)


def varies(rewards: jax.Array) -> jax.Array:
    """Whether a group's scored rewards differ at all: [B, G, K] -> [B, K]."""
    return jnp.nanmax(rewards, axis=1) > jnp.nanmin(rewards, axis=1)


def advantages(rewards: jax.Array) -> jax.Array:
    """(reward - group mean) / (group sample deviation + 1e-4), and 0 where unscored: [B, G, K]."""
    return _centred(rewards) / (jnp.nan_to_num(jnp.nanstd(rewards, 1, ddof=1, keepdims=True)) + STD_EPSILON)


def _centred(rewards: jax.Array) -> jax.Array:
    # The mean of equal floats can differ from them, and dividing by 1e-4 would magnify the residue.
    informative = varies(rewards)[:, None] & ~jnp.isnan(rewards)
    return jnp.where(informative, rewards - jnp.nanmean(rewards, axis=1, keepdims=True), 0.0)


def loss_terms(
    rewards: jax.Array, membership: jax.Array, supervised: jax.Array, weights: jax.Array, advantage: str
) -> LossTerms:
    """Spreads the step's loss over its prompts. `membership` [B, K] marks each prompt's objectives.

    per_reward: (1/K) sum_k weight_k L_k, where L_k sums over its domain's prompts and divides by B.
    summed:     one GRPO term on the weighted sum of rewards, plus weight_k L_k per supervised domain.
    """
    prompts, group_size, count = rewards.shape
    rewarded = membership & ~supervised
    nll_scale = jnp.sum((membership & supervised) * weights, axis=1) / prompts
    if advantage == "per_reward":
        grpo_scale = rewarded * weights / (count * prompts * group_size)
        return LossTerms(advantages(rewards), grpo_scale, nll_scale / count)

    # Centring first lets a missing reward count as its group's mean, not as zero.
    total = jnp.sum(_centred(rewards) * weights, axis=2, keepdims=True)
    total = jnp.where(jnp.isnan(rewards).all(axis=2, keepdims=True), jnp.nan, total)
    grpo_scale = rewarded.any(axis=1, keepdims=True) / (prompts * group_size)
    return LossTerms(advantages(total), grpo_scale, nll_scale)


def clipped_surrogate(log_ratio: jax.Array, advantage: jax.Array, clip: float) -> jax.Array:
    """GRPO's loss per token: -min(r A, clip(r, 1 - eps, 1 + eps) A)."""
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def kl_estimate(reference_log_ratio: jax.Array) -> jax.Array:
    """The k3 estimator of KL(policy || reference) at a sampled token, from log(reference / policy)."""
    return jnp.expm1(reference_log_ratio) - reference_log_ratio


def token_losses(
    terms: LossTerms,
    prompt: jax.Array,
    rollout: jax.Array,
    sampled: jax.Array,
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    reference_logprobs: jax.Array,
    *,
    clip: float,
    kl: float,
) -> jax.Array:
    """The weighted loss of all K objectives at each token, to be averaged over its completion.

    `prompt` and `rollout` say whose token it is; `sampled` is false for padding and supervised answers.
    """
    # Masked before the exponential: afterwards, an overflow would already have made the gradient NaN.
    log_ratio = jnp.where(sampled, logprobs - old_logprobs, 0.0)
    grpo = clipped_surrogate(log_ratio[..., None], terms.advantages[prompt, rollout], clip)
    if kl:
        grpo += kl * kl_estimate(jnp.where(sampled, reference_logprobs - logprobs, 0.0))[..., None]
    return jnp.sum(terms.grpo_scale[prompt] * grpo, axis=-1) - terms.nll_scale[prompt] * logprobs
