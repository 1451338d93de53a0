"""Times `recap-jax report` on 30 runs of 500 steps, made by stretching and perturbing one finished run."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recap_jax.evaluation import store
from recap_jax.runs import json_files

RUNS, STEPS, EVAL_EVERY = 30, 500, 50


def stretch(source: Path, folder: Path, method: int, seed: int) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("checkpoints", "completions", "tensorboard"))
    rng, run = random.Random(f"{method}/{seed}"), json.loads((folder / "run.json").read_bytes())
    run["config"] |= {"seed": seed, "steps": STEPS, "reweight": run["config"]["reweight"] | {"window": 10 + method}}
    json_files.write(folder / "run.json", run)
    lines = json_files.read_lines(folder / "metrics.jsonl")
    stretched = (lines[step * len(lines) // STEPS] for step in range(STEPS))
    noisy = ({key: x and x * rng.uniform(0.95, 1.05) for key, x in line.items()} for line in stretched)
    json_files.write_lines(folder / "metrics.jsonl", (line | {"step": step} for step, line in enumerate(noisy, 1)))
    for saved in store.stores(folder):
        last = saved.summary(saved.steps()[-1])
        for step in range(EVAL_EVERY, STEPS + 1, EVAL_EVERY):
            saved.finish(step, last | {"scores": [x * (rng.random() > method / 100) for x in last["scores"]]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run, such as quickstart's")
    source = parser.parse_args().run
    for seeds in (5, 1):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(RUNS):
                stretch(source, Path(folder) / str(number), *divmod(number, seeds))
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "recap_jax", "report", folder], check=True, capture_output=True)
            size = (Path(folder) / "report.html").stat().st_size / 1e6
            print(f"{RUNS // seeds} methods x {seeds} seed(s): {time.perf_counter() - start:.1f} s, {size:.1f} MB")


if __name__ == "__main__":
    main()
