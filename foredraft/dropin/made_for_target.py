"""The drafters for `use_mtp`, and for an `assistant_model` that reads the target's hidden states."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from foredraft.candidates.mtp import MtpDrafter
from foredraft.candidates.published.kinds import is_published, published_drafter
from foredraft.engine.capabilities import MtpInputs
from foredraft.engine.drafter import CandidateGenerator
from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.kernels.transformers.mtp import MTP_MODEL_TYPES
from foredraft.loading.checkpoint import Checkpoint
from foredraft.models.family import family_of

Recipe = tuple[Hashable, Callable[[], CandidateGenerator]]


def is_head(assistant: Any) -> bool:
    return assistant is not None and is_published(assistant.config.to_dict())


def head_recipe(assistant: Any) -> Recipe:
    return assistant, partial(published_drafter, assistant)


def may_have_mtp(model: Any) -> bool:
    """Whether the model is of a family whose MTP layer Foredraft reads."""
    try:
        return model.config.model_type in MTP_MODEL_TYPES or bool(family_of(model.config.to_dict()).mtp)
    except UnsupportedModelError:
        return False


def mtp_recipe(model: Any) -> Recipe:
    return "mtp", partial(_MtpFromFiles, model.name_or_path, getattr(model.config, "_commit_hash", None))


class _MtpFromFiles(MtpDrafter):
    """transformers drops the layer when it loads a model, so it is read from the files that the model came from."""

    def __init__(self, model_name: str, commit: str | None) -> None:
        super().__init__()
        self._model_name, self._commit = model_name, commit

    def find_weights(self) -> MtpInputs:
        try:
            return self._target.mtp_weights(self.vocab, Checkpoint.find(self._model_name, revision=self._commit))
        except UnsupportedModelError:
            raise
        except InputError as error:
            raise UnsupportedModelError(f"the files that would hold its MTP layer can't be read: {error}") from None
