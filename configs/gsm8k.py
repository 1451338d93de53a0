"""SmolLM2-135M on GSM8K, with supervised replay of general questions. It runs on a laptop's CPU.

The model solves few of these problems, so what it can earn is the format. The warm-up is kept short,
so that it only sometimes gets the format right and RL has to do the rest.
"""

from pathlib import Path

from ml_collections import ConfigDict

from recap_jax import config

GENERAL_QUESTIONS = Path(__file__).with_name("general_questions.jsonl")  # 40 model-written rows


def get_config() -> ConfigDict:
    c = config.default()
    c.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    c.steps, c.prompts_per_step, c.format_warmup_steps = 30, 8, 10
    c.rollout.max_tokens = 128
    c.optimizer.learning_rate = 5e-5

    source = "hf://openai/gsm8k?config=main&split=train"
    c.domains.math = config.domain(source, rewards=["accuracy", "think_format"], share=3)
    c.domains.general = config.domain(GENERAL_QUESTIONS, supervised=True, role="replay")
    return c
