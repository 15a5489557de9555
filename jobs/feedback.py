"""An operator's labels, and the pictures that are kept for them."""

import getpass
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from normalworld.errors import PictureError, SettingsError
from normalworld.messages import content_hash
from normalworld.records import Feedback, Label, Mark
from normalworld.settings import Settings, describe
from normalworld.store.samples import LABELLED_PICTURES, Sample
from normalworld.store.store import Store
from normalworld.store.views import literal
lazy from normalworld.jobs.pictures import encode_again


def give(
    store: Store,
    feedback: Feedback,
    *,
    key: str | None = None,
    encode: Callable[[dict[str, Any]], Sample] | None = None,
) -> Label:
    """Record a label. One with the `key` of an earlier one is a resend, and changes nothing.

    `encode` makes the sample from the inspection's row, if the picture was not kept.
    """
    row = _inspection(store, feedback)
    sample = store.samples.find(feedback.line, row["key"]) or (encode(row) if encode else None)
    if sample and feedback.label != "none":
        store.samples.add([replace(sample, kind="labelled")], keep=LABELLED_PICTURES)
    label = Label(
        line=feedback.line,
        image_key=row["key"],
        image_id=feedback.image_id,
        label=feedback.label,
        recorded_by=feedback.by,
        reason=feedback.reason,
        kept=sample is not None,
    )
    label = label.model_copy(update={"key": key}) if key else label
    store.logs.labels.add([label])
    return label


def in_force(store: Store, line: str) -> dict[str, Label]:
    """The latest label of each image that has one, by the image's key, oldest first."""
    latest: dict[str, Label] = {}
    for label in store.logs.labels.read(line=line):
        latest.pop(label.image_key, None)
        latest[label.image_key] = label
    return {key: label for key, label in latest.items() if label.label != "none"}


def give_with_file(
    store: Store,
    settings: Settings,
    line: str,
    image: str,
    label: Mark,
    *,
    by: str | None,
    reason: str,
    picture: Path | None = None,
) -> Label:
    """Label an image by its id or its file, whose id is its full path. The file serves if it was not kept."""
    store.models.check_known(line)
    given, data = {"image_id": image}, None
    if picture or os.path.isfile(image):  # noqa: PTH113 (which raises on an id that is too long)
        path = picture or Path(image)
        try:
            with path.open("rb") as file:
                data = file.read(settings.max_image_bytes)
        except OSError as error:
            raise PictureError(f"{path} cannot be read: {error.strerror}") from None
        given = {"image_id": image if picture else str(path.resolve()), "content_hash": content_hash(data)}
    try:
        feedback = Feedback(line=line, label=label, by=by or getpass.getuser(), reason=reason, **given)
    except ValidationError as error:
        raise SettingsError(describe(error)) from None
    # `partial` would import torch, which labels on kept pictures need not wait for.
    return give(
        store, feedback, encode=(lambda row: encode_again(store, settings, data, row)) if data else None
    )


def _inspection(store: Store, feedback: Feedback) -> dict[str, Any]:
    wanted = feedback.model_dump(include={"line", "image_id", "content_hash"}, exclude_none=True)
    rows: list[dict[str, Any]] = store.query(
        "SELECT key, line, image_id, model_version, verdict, reason, decided_at, tags FROM inspections "
        f"WHERE {' AND '.join(f'{name} = {literal(value)}' for name, value in wanted.items())} "
        "ORDER BY decided_at DESC LIMIT 1"
    ).to_pylist(maps_as_pydicts="strict")
    if not rows:
        content = " with this content" * ("content_hash" in wanted)
        raise PictureError(f"line {feedback.line!r} has inspected no image {feedback.image_id!r}{content}")
    if rows[0]["verdict"] == "error":
        raise PictureError(
            f"{feedback.image_id!r} could not be scored, so it takes no label: {rows[0]['reason']}"
        )
    return rows[0]
