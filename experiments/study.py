"""Runs one of the studies in docs/results.md, or resumes it, and writes its table and figure into experiments/results.

python experiments/study.py embedded --workdir runs/embedded
python experiments/study.py smolvlm --workdir runs/smolvlm
"""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from studies import embedded, smolvlm, summary

import recap_jax
from recap_jax import config, config_files
from recap_jax.commands import mixture

STUDIES: dict[str, Any] = {"embedded": embedded, "smolvlm": smolvlm}
PILOTS = ".pilots"  # hidden, so that the report passes them by


def train(command: Callable[..., Any], indexes: Sequence[int]) -> None:
    for index in indexes:
        command(index=index)


def train_all(command: Callable[..., Any], batches: Iterable[Sequence[int]], jobs: int) -> Any:
    """Other processes take a batch of points each. This one then does whatever is left."""
    if jobs > 1:
        with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(functools.partial(train, command), batches))
    return command()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    arguments = parser.parse_args()
    if arguments.jobs > 1:  # so that they can share a GPU
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    study, workdir = STUDIES[arguments.study], arguments.workdir
    c, points = study.get_config(workdir, arguments.split), list(study.sweep())
    if any(point["method"] == "modomodo" for point in points):
        pilots = [[index] for index in range(len(mixture.pilots(len(c.domains))))]
        (short := config_files.copy(c)).steps = c.steps // 2
        search = functools.partial(recap_jax.mixture, short, workdir / PILOTS)
        c.mixture = config.mixture(train_all(search, pilots, arguments.jobs))
    # Points that differ only in their seed share their compiled programs.
    alike = itertools.groupby(range(len(points)), lambda index: points[index] | {"seed": None})
    train_all(functools.partial(recap_jax.sweep, c, workdir, points), [list(own) for _, own in alike], arguments.jobs)
    summary.write(workdir, arguments.out / f"{arguments.study}_{arguments.split}")


if __name__ == "__main__":
    main()
