"""Greedy replies from a Hub model, a model folder or a run's work directory."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recap_jax import hosts, progress
from recap_jax.config import REPLY_TOKENS
from recap_jax.data import images as image_files
from recap_jax.devices import hardware, sharding
from recap_jax.errors import UserError
from recap_jax.models import hub, metadata, slots, weights
from recap_jax.models.inputs import Prompt
from recap_jax.models.layers import Execution
from recap_jax.rollout.embedding import Embedder
from recap_jax.rollout.policy import Policy
from recap_jax.rollout.sampling import Sampler
from recap_jax.runs import run_file, storage
from recap_jax.runs.saved_run import SavedRun
from recap_jax.validation import check_dtype

BATCH_SIZE = 16


class Reply(NamedTuple):
    text: str
    tokens: list[int]  # with the stop token, if one came
    logprobs: list[float]


class Generator:
    """Keeps a model loaded between calls. A setting that is not given is the run's, or else the model's own."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        max_pixels: int | None = None,
        split_images: bool | None = None,
        base: str | None = None,
    ) -> None:
        check_dtype(dtype)
        given: dict[str, Any] = {"dtype": dtype, "max_pixels": max_pixels, "split_images": split_images}
        settings = {key: value for key, value in given.items() if value is not None}
        if hosts.count() > 1:
            raise UserError("generate runs on one host")
        self._name, self._params, folder = os.fspath(model), None, storage.open_folder(model)
        self._run = SavedRun(folder, base=base, **settings) if run_file.read(folder.path) else None
        self._model = self._run.model if self._run else metadata.open_model(self._name, **settings)
        if not (self._run or dtype) and self._model.stored_dtype == np.float32:  # as transformers would
            self._model = dataclasses.replace(self._model, network=self._model.network.clone(dtype=np.dtype("float32")))
        devices, network = hardware.at_hand(), self._model.network
        self._mesh = sharding.make_mesh(shape=devices.mesh_shape(network, BATCH_SIZE))
        self._network = network.executed(Execution(devices.kernel(network)))
        self._embedder = Embedder(self._network, self._mesh, frozen=True)
        hardware.keep_compilations()

    def __call__(
        self,
        prompts: str | Sequence[str],
        images: Sequence[Any] | None = None,
        *,
        max_tokens: int = REPLY_TOKENS,
        batch_size: int = BATCH_SIZE,
    ) -> list[Reply]:
        """A reply to each prompt. `images` has an entry per prompt: None, an image, or a list of images.

        An image is a path, encoded bytes or a PIL image. Images come first in the user's turn.
        """
        if isinstance(prompts, str):
            prompts, images = [prompts], [images]
        images = [None] * len(prompts) if images is None else images
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError("each prompt must be text")
        if not isinstance(images, list | tuple) or len(images) != len(prompts):
            raise UserError(f"images must be a list with an entry for each of the {len(prompts)} prompts")
        if min(max_tokens, batch_size) < 1:
            raise UserError("max_tokens and batch_size must be above 0")

        network, chat, rows = self._network, self._model.chat, min(batch_size, len(prompts))
        policy = Policy(chat.stop_tokens, network.text.vocabulary, temperature=0.0)
        sampler = Sampler(network, policy, self._mesh, group_size=1, max_tokens=max_tokens)
        order, replies = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
        with progress.shown("replying", len(order)) as advance:
            for start in range(0, len(order), batch_size):
                indexes = order[start : start + batch_size]
                batch = [self._prompt(prompts[index], images[index]) for index in indexes]
                params = self._loaded()
                groups = sampler.sample(params, self._embedder.embed(params, batch), np.zeros((len(batch), 1)), rows)
                for index, [(tokens, logprobs)] in zip(indexes, groups, strict=True):
                    replies[index] = Reply(chat.reply_text(tokens), tokens.tolist(), logprobs.tolist())
                advance(len(indexes))
        return [replies[index] for index in range(len(prompts))]

    def _prompt(self, text: str, images: Any) -> Prompt:
        listed = [] if images is None else images if isinstance(images, list | tuple) else [images]
        if not (text or listed):
            raise UserError("the prompt is empty")
        try:
            text.encode()  # a shell can pass bytes that are not text
            pictures = image_files.decode([image_files.locate(image) for image in listed])
            prompt = self._model.chat.prompt([*pictures, text] if text else pictures)
        except ValueError as error:
            raise UserError(str(error)) from error
        if len(prompt.tokens) > self._model.context:
            raise UserError(f"a prompt has {len(prompt.tokens)} tokens, and the model's limit is {self._model.context}")
        return prompt

    def _loaded(self) -> Any:
        """The weights, read only once a prompt has proved sound."""
        network = self._model.network
        if self._params is None and self._run:
            self._params = self._run.params(self._mesh)
        elif self._params is None:
            tensors = weights.open_checkpoint(network, hub.weights_folder(self._name))
            self._params = weights.load(slots.of_network(network), tensors, self._mesh, network.dtype)
        return self._params


def generate(
    model: str | os.PathLike[str],
    prompts: str | Sequence[str],
    images: Sequence[Any] | None = None,
    *,
    max_tokens: int = REPLY_TOKENS,
    batch_size: int = BATCH_SIZE,
    **settings: Any,
) -> list[Reply]:
    """Loads a `Generator` with these settings, and calls it once."""
    return Generator(model, **settings)(prompts, images, max_tokens=max_tokens, batch_size=batch_size)
