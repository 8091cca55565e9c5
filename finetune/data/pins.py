"""What a run's first start took from the clock and from the Hub, and its resumes take again."""

import datetime

from pydantic import BaseModel, Field


class Pins(BaseModel):
    # The day that the chat template sees. None before the first start, or if it never asks.
    template_date: datetime.date | None = None
    # The commit of each Hub data set, by `OWNER/NAME@REVISION` as the config asks for it.
    revisions: dict[str, str] = Field(default_factory=dict)
