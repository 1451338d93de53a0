"""The release that wrote format 3 ran this, and left `run`. `steps_3_and_4.jsonl` is how it then went on."""

from recap_jax import config


def checksum(completion, row):
    return sum(completion.encode()) % 2


def get_config():
    c = config.default()
    c.model.name, c.model.dtype, c.model.from_scratch = "model", "float32", True
    c.held_out_rows = 4
    c.steps, c.prompts_per_step, c.kl, c.optimizer.learning_rate = 2, 4, 0.01, 1e-2
    c.rollout.max_tokens, c.reweight.window = 4, 1
    c.domains.maths = config.domain("rows.jsonl", ["accuracy", config.reward(checksum, factor=2)])
    c.domains.copy = config.domain("rows.jsonl", supervised=True, role="replay")
    c.evals.maths = config.evaluation("held_out.jsonl")
    return c
