"""Where a model's files come from: a folder, or one revision of a repository on the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from sapwood.core.errors import first_line
from sapwood.model import adapter_folder

_LOG_IN = "run `hf auth login` or set HF_TOKEN, on every machine of the run"


@dataclass(frozen=True)
class Source:
    """A folder, or a Hugging Face id with a branch, a tag or a commit. A folder ignores the revision."""

    name: str
    revision: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` that go with the name."""
        return {"revision": self.revision or "main", "trust_remote_code": False}

    @property
    def tokenizer_options(self) -> dict[str, Any]:
        # Or `mistral-common`, which comes with vLLM, would give a tokenizer that has no chat template.
        return self.options | {"mistral_format": False}

    @property
    def needs_download(self) -> bool:
        if Path(self.name).exists():
            return False
        file = "generation_config.json"  # which is fetched after the weights
        return not isinstance(
            huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision), str
        )

    def find(self, file: str) -> Path | None:
        """Find one of its files. If it cannot be reached at all, loading it will say why."""
        try:
            return Path(transformers.utils.cached_file(self.name, file, revision=self.revision))
        except Exception:  # the hub has errors of its own
            return None

    def has_any(self, files: Sequence[str]) -> bool:
        return any(map(self.find, files))

    def commit(self) -> str | None:
        """The commit that the revision stands for now, or offline the one that it last stood for."""
        if Path(self.name).exists():
            return None
        file = self.find("config.json") or self.find(adapter_folder.CONFIG)
        return file.parent.name if file else None  # the cache has a folder for each commit


def explain_failure(error: BaseException, name: str, fix: str) -> str:
    """Say why `name` did not load, and what to do. That is `fix`, unless the Hub has refused."""
    page = f"{huggingface_hub.constants.ENDPOINT}/{name}"
    for cause in _causes(error):
        if isinstance(cause, GatedRepoError) and cause.response.status_code == HTTPStatus.FORBIDDEN:
            return (
                f"it is gated, and your token has no access. Accept its terms at {page}, as the account "
                "that `hf auth whoami` names, and wait for any approval. A fine-grained token also needs "
                "the permission to read gated repositories."
            )
        if isinstance(cause, GatedRepoError):
            return f"it is gated, and you are not logged in. Accept its terms at {page}. Then {_LOG_IN}."
        if isinstance(cause, RevisionNotFoundError):
            return f"it has no such revision. Name one of the branches, tags or commits at {page}."
        if isinstance(cause, RepositoryNotFoundError):
            return f"it is no folder, and the Hub shows no such model. {fix} If it is private, {_LOG_IN}."
    return f"{first_line(error)}. {fix}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
