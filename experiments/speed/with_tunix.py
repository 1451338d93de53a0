"""Tunix's side, through `GRPOLearner.train` with its built-in sampler. It has no SmolVLM, so it runs on text alone."""

import contextlib
import random
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from speed.workloads import Workload


def run(
    workload: Workload, schedule: list[list[dict[str, Any]]], folder: Path, dtype: str, microbatch: str
) -> dict[str, Any]:
    """`microbatch` counts prompts. A step lasts from one rollout's start to the next, so a last one is begun."""
    files = huggingface_hub.snapshot_download(workload.model, allow_patterns=["*.json", "model.safetensors"])
    tokenizer, sizes = transformers.AutoTokenizer.from_pretrained(files), transformers.AutoConfig.from_pretrained(files)
    shapes = llama.ModelConfig(
        num_layers=sizes.num_hidden_layers,
        vocab_size=sizes.vocab_size,
        embed_dim=sizes.hidden_size,
        hidden_dim=sizes.intermediate_size,
        num_heads=sizes.num_attention_heads,
        head_dim=sizes.head_dim,
        num_kv_heads=sizes.num_key_value_heads,
        rope_theta=sizes.rope_parameters["rope_theta"],
        norm_eps=sizes.rms_norm_eps,
        weight_tying=sizes.tie_word_embeddings,
    )
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp"))
    model = llama_params.create_model_from_safe_tensors(files, shapes, mesh, jnp.dtype(dtype))
    prompt_tokens = workload.prompt_tokens[1]
    settings = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys([rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT], mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-6)),
            eval_every_n_steps=10**6,
            max_steps=len(schedule) + 1,
            mini_batch_size=workload.prompts,
            train_micro_batch_size=int(microbatch),
            rollout_micro_batch_size=workload.prompts,
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=workload.cap,
            max_prompt_length=prompt_tokens,
            kv_cache_size=prompt_tokens + workload.cap,
            temperature=1.0,
            eos_tokens=[-1],
        ),
    )
    engine = rl_cluster.RLEngine(actor=model, tokenizer=tokenizer, cluster_config=settings)
    steps, plain_generate, compiling = list[dict[str, Any]](), engine.generate, list[float]()

    def generate(*arguments: Any, **options: Any) -> Any:
        jax.block_until_ready(jax.live_arrays())
        if steps:
            steps[-1]["seconds"] = time.perf_counter() - steps[-1]["start"]
            steps[-1]["update"] = steps[-1]["seconds"] - steps[-1]["sample"]
        if len(steps) == len(schedule):
            raise Finished
        steps.append({"start": time.perf_counter(), "padding": 0.0})
        output = plain_generate(*arguments, **options)
        assert (
            len(output.tokens) == workload.prompts * workload.group_size
            and max(map(len, output.tokens)) == workload.cap
        )
        steps[-1]["sample"] = time.perf_counter() - steps[-1]["start"]
        return output

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.append(duration_secs)
            if steps[1:]:  # as on our side, compiling does not count
                steps[-1]["start"] += duration_secs

    def rendered(row: dict[str, Any]) -> str:
        turn = [{"role": "user", "content": row["prompt"]}]
        return tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)

    engine.generate = generate
    jax.monitoring.register_event_duration_secs_listener(listen)
    algorithm = grpo_learner.GRPOConfig(num_generations=workload.group_size, num_iterations=1, beta=0.0)
    learner = grpo_learner.GRPOLearner(engine, algorithm, lambda prompts, **_: [random.random() for _ in prompts])
    with mesh, contextlib.suppress(Finished):
        learner.train([{"prompts": np.array(list(map(rendered, rows)))} for rows in [*schedule, schedule[-1]]])
    return {"steps": steps, "compile": sum(compiling), "peak": None}


class Finished(Exception):
    pass
