"""SmolVLM-256M learns to count shapes, with supervised replay of reading. LoRA keeps it within a laptop's CPU."""

from ml_collections import ConfigDict

from recap_jax import config


def get_config() -> ConfigDict:
    c = config.default()
    c.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    c.model.lora_rank = 8
    c.steps, c.prompts_per_step, c.eval_every = 50, 8, 25
    c.rollout.group_size, c.rollout.max_tokens = 8, 12
    c.optimizer.learning_rate = 2e-4

    instruction = "Answer with a number."
    c.domains.counting = config.domain("pictures://counting/train", ["accuracy"], share=3, instruction=instruction)
    c.domains.ocr = config.domain("pictures://ocr/train", supervised=True, role="replay")
    c.evals.counting = config.evaluation("pictures://counting/test")
    c.evals.ocr = config.evaluation("pictures://ocr/test", role="general", max_rows=64)
    return c
