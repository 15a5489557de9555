"""What is kept beside the verdicts: events, labels, runs of jobs and measures of drift."""

import uuid
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

Text = Annotated[str, Field(max_length=2000)]
Mark = Literal["good", "defective", "none"]
JobName = Literal["recalibrate", "refit", "drift", "compact", "expire"]
Outcome = Literal["promoted", "held", "unchanged", "done", "failed"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    # 32 hexadecimal digits. Of several records with one key, a journal keeps the first.
    key: str = Field(default_factory=lambda: uuid.uuid4().hex)
    # None for what concerns no one line.
    line: str | None
    recorded_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))


class Event(Record):
    """Something that people should hear of."""

    # A refusal is of messages on the feedback topic. The last five are never stored as events: the view
    # `events` derives them from activations and changeovers.
    kind: Literal[
        "alert",
        "acknowledged",
        "cleared",
        "refusal",
        "fit",
        "promotion",
        "approval",
        "rollback",
        "changeover",
    ]
    # For the first three kinds, which alert, such as `drift`.
    name: str | None = None
    message: str
    recorded_by: str | None = None
    version: int | None = None


class Feedback(BaseModel):
    """An operator's word on an inspection, as it is sent. The label `none` takes an earlier one back."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    line: str
    image_id: str
    # Without it, the latest image with this id is meant.
    content_hash: str | None = None
    label: Mark
    by: Annotated[Text, Field(min_length=1)]
    reason: Text = ""


class Label(Record):
    """Feedback as it is stored. An image's latest label is in force."""

    image_key: str
    image_id: str
    label: Mark
    recorded_by: str
    reason: str
    # Whether the picture's tokens were kept. If not, the label can teach nothing.
    kept: bool


class Result(BaseModel):
    """What a job decided, and why, in a sentence."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    outcome: Outcome
    reason: str
    version: int | None = None


class Run(Record):
    """One run of a job, recorded when it ended."""

    job: JobName
    started_at: AwareDatetime
    outcome: Outcome
    reason: str
    version: int | None = None


class Measurement(Record):
    """A sampled picture as the line's approved model sees it, however far the live one has adapted."""

    image_key: str
    image_id: str
    decided_at: AwareDatetime
    tags: dict[str, str]
    baseline_version: int
    # By name: `score`, each energy, `brightness`, `sharpness`, and the heat of each of the 4 x 4 cells,
    # such as `row 1, column 2`. The baseline's card has the usual values of each.
    measures: dict[str, float]


class Changeover(Record):
    """From now on, images that name no line and come from this camera or topic belong to `line`."""

    source: str
    recorded_by: str
    reason: Text = ""
