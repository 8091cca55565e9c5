"""The date and Hub commits that a run saw at its first start, and that every resume reuses."""

import datetime
from typing import Self

from pydantic import BaseModel, Field

from finetune.config.schema import ModelConfig


class Pins(BaseModel):
    # The date that the chat template sees. None before the first start, or if it prints no date.
    template_date: datetime.date | None = None
    # The commit of each Hub data set, by `OWNER/NAME@REVISION` as the config asks for it.
    revisions: dict[str, str] = Field(default_factory=dict)
    # The commit of a Hub model, by `NAME` or `NAME@REVISION`. Earlier versions stored none.
    models: dict[str, str] = Field(default_factory=dict)

    def commit_of(self, model: ModelConfig) -> str | None:
        """Return the pinned commit, unless the run began with another name or revision."""
        return self.models.get(_key(model))

    def with_commit(self, model: ModelConfig, commit: str | None) -> Self:
        """Return a copy that pins `model`. A local folder has no commit."""
        return self.model_copy(update={"models": {_key(model): commit} if commit else {}})


def _key(model: ModelConfig) -> str:
    return f"{model.name}@{model.revision}" if model.revision else model.name
