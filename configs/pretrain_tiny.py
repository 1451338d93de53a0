"""Pretrains the embedded model from random weights. `experiments/build_tiny.py` runs this and saves it."""

from ml_collections import ConfigDict

from recap_jax import config
from recap_jax.rewards.formats import FORMATS


def get_config() -> ConfigDict:
    c = config.default()
    c.model.name, c.model.from_scratch = "tiny", True
    c.steps, c.prompts_per_step = 5000, 32
    c.checkpoint_every = c.eval_every = 500
    c.rollout.max_tokens = 32
    c.reweight.scheme = "fixed"
    c.optimizer.learning_rate, c.optimizer.warmup_fraction = 8e-4, 0.03
    c.optimizer.b2, c.optimizer.weight_decay = 0.98, 0.05

    for task, share, instruction, scorer in [
        ("reasoning", 3, FORMATS["think_format"].instruction, "accuracy"),
        ("grounding", 4, FORMATS["answer_format"].instruction, "iou"),
        ("caption", 2, "", "accuracy"),
        ("ocr", 1, "", "accuracy"),
    ]:
        source = f"pictures://{task}/demonstrations"
        c.domains[task] = config.domain(source, supervised=True, share=share, instruction=instruction)
        c.evals[task] = config.evaluation(f"pictures://{task}/validation", scorer=scorer)
    return c
