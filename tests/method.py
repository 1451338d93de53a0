"""The method as docs/method.md words it, in plain loops that share no code with the package."""

import math

import numpy as np
import torch


def weights(histories, is_loss, scheme="recap", window=10, temperature=5.0, alpha=0.5, factors=1.0):
    """Weight, convergence and instability from each objective's whole list of signals."""
    convergence, instability = np.full((2, len(histories)), np.nan)
    for k, history in enumerate(histories):
        recent = np.array([x for x in history if math.isfinite(x)][-2 * window :], np.float64)
        if len(recent) < 2 * window:
            continue
        floor = 1e-8 if is_loss[k] else 0.05
        old, new = max(recent[:window].mean(), floor), max(recent[window:].mean(), floor)
        convergence[k] = min(max(old / new if is_loss[k] else new / old, 1 / 5), 5)
        instability[k] = recent.std(ddof=1) / (new + old)
        if scheme == "recap_released":
            convergence[k], instability[k] = 1 / convergence[k], recent.std() / max(recent.mean(), floor)

    def shares(scores):
        exponentials = np.exp((scores - scores.max()) / temperature)
        return len(scores) * exponentials / exponentials.sum()

    weight, active = np.ones(len(histories)), ~np.isnan(convergence)
    c, i = convergence[active], instability[active]
    if active.any() and scheme == "recap":
        weight[active] = shares(2 * (alpha * c + (1 - alpha) * i))
    if active.any() and scheme == "recap_released":
        weight[active] = alpha * shares(c) + (1 - alpha) * shares(i)
    return weight * factors, convergence, instability


def grpo(logprobs, old, reference, rewards, clip, kl):
    """One prompt's loss. The first three arguments hold one tensor per completion."""
    rewards = np.asarray(rewards, np.float64)
    scored = rewards[~np.isnan(rewards)]
    losses = []
    for new, before, start, reward in zip(logprobs, old, reference, rewards, strict=True):
        advantage = 0.0 if np.isnan(reward) else (reward - scored.mean()) / (scored.std(ddof=1) + 1e-4)
        ratio = torch.exp(new - before)
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        k3 = torch.exp(start - new) - (start - new) - 1
        losses.append((kl * k3 - surrogate).mean())
    return sum(losses) / len(losses)
