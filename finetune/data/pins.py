"""The date and Hub commits that a run saw at its first start, and that every resume reuses."""

import datetime

from pydantic import BaseModel, Field


class Pins(BaseModel):
    # The date that the chat template sees. None before the first start, or if it prints no date.
    template_date: datetime.date | None = None
    # The commit of each Hub data set, by `OWNER/NAME@REVISION` as the config asks for it.
    revisions: dict[str, str] = Field(default_factory=dict)
