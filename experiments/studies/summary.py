"""A study's runs as a table with a line for each, a figure, and the paired comparisons. Scores run from 0 to 100."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from recap_jax.evaluation.retention import mean, paired
from recap_jax.reporting import figures, runs
from recap_jax.reporting.runs import Method, Run
from recap_jax.runs import storage

LAST_STEPS = 10  # over which a run's final thinking length and format are averaged
BASELINES = ("reasoning_only", "uniform", "recap")


def write(workdir: Path, stem: Path) -> None:
    [methods] = runs.comparisons(runs.find([storage.open_folder(workdir)]))
    lines = {method.label: {run.settings["seed"]: _line(run) for run in method.runs} for method in methods}
    rows = [{"method": label, "seed": seed} | line for label, own in lines.items() for seed, line in own.items()]
    stem.parent.mkdir(parents=True, exist_ok=True)
    with stem.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{x:.4g}" if isinstance(x, float) else x for key, x in row.items()} for row in rows)
    with mpl.rc_context(figures.STYLE):
        _figure(methods).savefig(stem.with_suffix(".png"), dpi=110)

    sets = [each.name for each in methods[0].runs[0].sets]
    changes = [f"change/{name}" for name in [*sets, "general"]]
    _show("Change from the base model", lines, [*changes, "thinking", "in_format"])
    for baseline in BASELINES:
        _show(f"Less {baseline} on the same seed", lines, [*changes, "thinking"], lines[baseline])
    weighed = {label: own for label, own in lines.items() if label.startswith("recap")}
    _show("Weights", weighed, [key for key in weighed["recap"][0] if key.startswith("weight")], digits=3)


def _line(run: Run) -> dict[str, float]:
    line = {f"before/{each.name}": 100 * each.before.score for each in run.sets}
    line |= {f"change/{each.name}": 100 * each.after.change for each in run.sets}
    line["change/general"] = 100 * run.mean_change("general")
    line |= {"thinking_at_first": mean(_thinking(run)[:1]), "thinking": mean(_thinking(run)[-LAST_STEPS:])}
    line["in_format"] = 100 * mean(_per_step(run, f"signal/{run.sets[0].name}.think_format")[-LAST_STEPS:])
    active = {key: values[2 * run.settings["reweight.window"] - 1 :] for key, values in _weights(run).items()}
    quantiles = np.quantile(np.concatenate(list(active.values())), [0, 0.05, 0.95, 1]).tolist()
    line |= dict(zip(["weight_min", "weight_p5", "weight_p95", "weight_max"], quantiles, strict=True))
    return line | {f"weight/{name}": mean(values) for name, values in active.items()}


def _per_step(run: Run, metric: str) -> np.ndarray:
    return run.metrics.get(metric, np.full(run.steps_done, np.nan))  # a mixture may leave the target out


def _thinking(run: Run) -> np.ndarray:
    return _per_step(run, f"thinking_tokens/{run.sets[0].name}")


def _weights(run: Run) -> dict[str, np.ndarray]:
    return {key.removeprefix("weight/"): values for key, values in run.metrics.items() if key.startswith("weight/")}


def _interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean over seeds, and the margin of its 95% t interval."""
    return paired(np.array(values), range(len(values)))


def _show(title: str, lines: dict[str, Any], columns: list[str], less: Any = None, digits: int = 1) -> None:
    print(f"\n{title}\n\n| method | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for label, own in lines.items():
        values = ([line[key] - (less[seed][key] if less else 0) for seed, line in own.items()] for key in columns)
        cells = (f"{centre:.{digits}f} ± {margin:.{digits}f}" for centre, margin in map(_interval, values))
        if own is not less:
            print(f"| {label} | {' | '.join(cells)} |")


def _figure(methods: Sequence[Method]) -> Figure:
    figure = Figure((11, 4.2), layout="constrained")
    trade_off, weights, thinking = figure.subplots(1, 3)
    plain = [method for method in methods if " " not in method.label]  # not the ablations
    for method, colour in zip(plain, figures.COLOURS, strict=False):
        changes = [[100 * run.mean_change(role) for run in method.runs] for role in ("target", "general")]
        (x, across), (y, up) = map(_interval, changes)
        trade_off.errorbar(x, y, up, across, "o", color=colour, elinewidth=0.8, label=method.label)
        lengths = [_thinking(run) for run in method.runs]
        thinking.plot(method.runs[0].metrics["step"], np.nanmean(lengths, axis=0), color=colour, linewidth=1)
    trade_off.axhline(0, color="black", linewidth=0.6)
    trade_off.set(title="Gain against forgetting", xlabel="change on the target", ylabel="mean change on the others")
    thinking.set(title="Thinking on the target", xlabel="step", ylabel="tokens")

    recap = next(method.runs for method in plain if method.label == "recap")
    for name, dashes in zip(_weights(recap[0]), ["-", "--", ":", "-.", (0, (1, 3))], strict=False):
        curve = np.mean([_weights(run)[name] for run in recap], axis=0)
        weights.plot(recap[0].metrics["step"], curve, linestyle=dashes, color="black", linewidth=1, label=name)
    weights.set(title="RECAP's weights, mean over seeds", xlabel="step")
    weights.legend(fontsize=7)
    figure.legend(*trade_off.get_legend_handles_labels(), loc="outside lower center", ncols=len(plain))
    return figure
