"""Finds the folder of a model that is given as a Hub id, a folder or "tiny"."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils

from recap_jax.errors import UserError, first_line

TINY = Path(__file__).with_name("tiny")
METADATA_FILES = [
    *["config.json", "generation_config.json", "adapter_config.json", "*processor_config.json", "LICENSE*"],
    *["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"],
    *["added_tokens.json", "special_tokens_map.json", "chat_template.json", "chat_template.jinja"],
]


class _PatientBar(utils.tqdm):
    """Appears only once a download has taken a while. The Hub's own bars do even if every file is in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "leave": False})

    def display(self, *arguments: Any, **options: Any) -> Any:
        return self.format_dict["elapsed"] >= self.delay and super().display(*arguments, **options)


def metadata_folder(name: str) -> Path:
    return local_folder(name) or _download(name, METADATA_FILES)


def weights_folder(name: str) -> Path:
    return local_folder(name) or _download(name, ["model*.safetensors", "model.safetensors.index.json"])


def pinned(name: str) -> str:
    """A name that finds the same files later and from elsewhere: an absolute path, or `id@commit`."""
    if folder := local_folder(name):
        return name if name == "tiny" else str(folder.resolve())
    return f"{name.partition('@')[0]}@{metadata_folder(name).name}"


def hub_id(name: str) -> tuple[str, str | None]:
    """The repository and any revision; a folder stays as it is."""
    if folder := local_folder(name):
        return str(folder), None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def local_folder(name: str) -> Path | None:
    folder = TINY if name == "tiny" else Path(name).expanduser()
    return folder if folder.is_dir() else None


def _download(name: str, patterns: list[str]) -> Path:
    repository, revision = hub_id(name)
    try:
        options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "tqdm_class": _PatientBar}
        return Path(huggingface_hub.snapshot_download(repository, **options))
    except errors.GatedRepoError as error:
        raise UserError(f"the model {name!r} is gated: accept its terms on the Hub, then `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        cause = "the Hub has no such model. Check its spelling, or run `hf auth login` if it is private"
        raise UserError(f"the model {name!r} is not a folder, and {cause}") from error
    except errors.HFValidationError as error:
        raise UserError(f"the model {name!r} is not a folder, and not a Hub id such as owner/name") from error
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise UserError(f"the model {name!r} is not a folder, and the Hub did not supply it: {cause}") from error
