"""`mixture`: MoDoMoDo's search (arXiv 2505.24871). Pilot runs, a quadratic fit, and the fit's best mixture."""

import itertools
import os

import numpy as np
from ml_collections import ConfigDict

from recap_jax import config as settings
from recap_jax import config_files, display, hosts, methods
from recap_jax.commands import sweep
from recap_jax.errors import UserError
from recap_jax.evaluation import retention
from recap_jax.runs import json_files, storage

RIDGES = np.logspace(-6, 1, 15)
CANDIDATES = 100_000
RESULT = "modomodo.py"
TEMPLATE = '''"""The mixture that the pilots in this folder predict to be best. Use it as `--config {name}:modomodo`."""

from recap_jax import config


def get_config():
    c = config.load({base!r})
    c.mixture = config.mixture({shares})
    return c
'''


def mixture(
    config: ConfigDict, workdir: str | os.PathLike[str], base: str | None = None, *, index: int | None = None
) -> dict[str, float] | None:
    """Each domain's share. A pilot's score is its mean on rows held out of the domains, not on the config's sets.

    With `base`, the config's name, it also writes `modomodo.py`: that config with these shares.
    With `index` it trains only that pilot, and returns None unless the others are finished.
    """
    names = [name for name, domain in config.domains.items() if domain.share > 0]
    if len(names) < 2:
        raise UserError("a mixture needs at least two domains")
    (even := config_files.copy(config)).mixture = settings.mixture(dict.fromkeys(names, 1))
    even.evals, even.eval_every = ConfigDict(), 0
    tried = pilots(len(names))
    points = [
        {f"domains.{name}.share": share for name, share in zip(names, row, strict=True)} for row in tried.tolist()
    ]
    pilot = methods.apply(even, "modomodo")
    if not (report := sweep.sweep(pilot, workdir, points, index=index)):
        return None
    scores = [
        retention.mean([row["after"] for row in report.rows if os.path.basename(row["run"]) == name])  # noqa: PTH119
        for name in sweep.configs(pilot, points)
    ]
    if np.isnan(scores).any():
        raise UserError("the pilots have no scores; the domains must be able to hold rows out")
    best, predicted, error = best_mixture(tried, np.array(scores))
    shares = {name: round(share, 3) for name, share in zip(names, best.tolist(), strict=True)}
    display.say(f"The best mixture is {shares}, predicted to score {predicted:.1f}.")
    display.say(
        f"Left out one at a time, the pilots are predicted to within {error:.1f}; their best is {max(scores):.1f}."
    )

    def write() -> None:
        folder = storage.open_folder(workdir)
        json_files.replace(
            folder.path / RESULT,
            TEMPLATE.format(name=RESULT, base=base, shares=dict.fromkeys(config.domains, 0.0) | shares),
        )
        folder.upload()

    if base:
        hosts.leading(write)
    return shares


def pilots(count: int) -> np.ndarray:
    """Each domain alone, left out and favoured; all evenly; and each pair, which the fit needs to be determined."""
    alone = np.eye(count)
    mixes = [*alone, *(1 - alone), np.ones(count), *(1 + 2 * alone)]
    pairs = [first + second for first, second in itertools.combinations(alone, 2)]
    distinct = list(dict.fromkeys(tuple(np.round(mix / mix.sum(), 4)) for mix in [*mixes, *pairs]))
    return np.array(distinct)


def best_mixture(mixtures: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Fits score = a + b'w + w'Cw, with the ridge that best predicts each pilot from the others.

    Returns the best of many mixtures, its predicted score, and the root mean square error of those predictions.
    """

    def left_out_error(ridge: float) -> float:
        others = ~np.eye(len(scores), dtype=bool)
        guesses = [_predict(mixtures[rest], scores[rest], ridge, mixtures[~rest])[0] for rest in others]
        return float(np.sqrt(np.mean((guesses - scores) ** 2)))

    error, ridge = min((left_out_error(ridge), ridge) for ridge in RIDGES)
    candidates = np.concatenate([mixtures, np.random.default_rng(0).dirichlet([0.7] * mixtures.shape[1], CANDIDATES)])
    predicted = _predict(mixtures, scores, ridge, candidates)
    return candidates[predicted.argmax()], float(predicted.max()), error


def _predict(mixtures: np.ndarray, scores: np.ndarray, ridge: float, asked: np.ndarray) -> np.ndarray:
    terms = _terms(mixtures)
    centred = terms - (centre := terms.mean(axis=0))  # so that the ridge spares the constant
    slopes = np.linalg.solve(centred.T @ centred + ridge * np.eye(len(centre)), centred.T @ (scores - scores.mean()))
    return scores.mean() + (_terms(asked) - centre) @ slopes


def _terms(mixtures: np.ndarray) -> np.ndarray:
    first, second = np.triu_indices(mixtures.shape[1])
    return np.hstack([mixtures, mixtures[:, first] * mixtures[:, second]])
