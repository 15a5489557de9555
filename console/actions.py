"""What people change: labels, the live version, alerts and changeovers."""

from typing import Annotated

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from normalworld.console.context import Context
from normalworld.errors import ConflictError
from normalworld.jobs import approval
from normalworld.jobs.feedback import give
from normalworld.records import Changeover, Feedback, Label, Text
from normalworld.store.models import Activation
from normalworld.workers.routes import change_over

router = APIRouter(prefix="/api", tags=["changes"])

Name = Annotated[Text, Field(min_length=1)]


class Signed(BaseModel):
    model_config = ConfigDict(extra="forbid")

    by: Annotated[Name, Field(description="Who decides. It is recorded as given.")]


class Marking(Feedback):
    # FastAPI cannot describe a body whose schema is put off.
    model_config = ConfigDict(defer_build=False)


class Approval(Signed):
    line: Name
    version: Annotated[int | None, Field(gt=0, lt=10**9, description="By default, the held one.")] = None
    reason: Text = "approved"


class Rollback(Signed):
    line: Name
    version: Annotated[int | None, Field(description="If given, this version must still be live.")] = None
    reason: Text = "rolled back"


class Acknowledgement(Signed):
    line: Name | None
    name: Name


class Route(Signed):
    source: Annotated[Name, Field(description="A `camera` tag, or a topic.")]
    line: Name
    reason: Text = ""


@router.post("/feedback")
def feedback(console: Context, given: Marking) -> Label:
    """Mark an inspected part as good or defective, or take the mark back."""
    console.store.models.check_known(given.line)
    return give(console.store, given)


@router.post("/approve")
def approve(console: Context, given: Approval) -> Activation:
    """Make a version live, and the baseline that drift is measured from."""
    store = console.store
    store.models.check_known(given.line)
    if given.version not in (None, *store.models.versions(given.line)):
        raise HTTPException(404, f"line {given.line!r} has no version {given.version}")
    return approval.approve(store, given.line, given.version, by=given.by, reason=given.reason)


@router.post("/rollback")
def rollback(console: Context, given: Rollback) -> Activation:
    """Undo the latest promotion or approval."""
    if given.version not in (None, console.store.models.live(given.line)):
        raise ConflictError(f"version {given.version} is not live, so nothing was rolled back")
    return approval.rollback(console.store, given.line, by=given.by, reason=given.reason)


@router.post("/acknowledge", status_code=204)
def acknowledge(console: Context, given: Acknowledgement) -> None:
    """Say that somebody has seen an open alert."""
    alerts = console.store.logs.alerts
    if (given.line, given.name) not in alerts.current():
        raise HTTPException(404, f"no alert {given.name!r} is open there")
    alerts.acknowledge(given.line, given.name, given.by)


@router.post("/changeover")
def changeover(console: Context, given: Route) -> Changeover:
    """From now on, pictures from a camera or topic that name no line belong to this one."""
    return change_over(console.store, given.source, given.line, by=given.by, reason=given.reason)
