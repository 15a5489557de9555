"""Takes operators' labels from the feedback topic."""

import threading

from pydantic import ValidationError

from normalworld.errors import ModelError, PictureError
from normalworld.jobs.feedback import give
from normalworld.jobs.loops import repeat
from normalworld.messages import content_hash, key_of
from normalworld.records import Event, Feedback
from normalworld.settings import Settings, describe
from normalworld.store.store import Store
from normalworld.transport.kafka_records import Message, open_feedback

MAX_MESSAGE_BYTES = 64 * 2**10
_RETRY_SECONDS = 2.0
_MOST_CHARACTERS = 500


def take_feedback(settings: Settings, store: Store, stop: threading.Event) -> None:
    """A message is committed once its label or its refusal is in the store."""

    def consume() -> None:
        with open_feedback(settings) as topic:
            while not stop.is_set():
                if messages := topic.poll():
                    _take(store, messages)
                    topic.commit()

    repeat("Reading the feedback topic", consume, _RETRY_SECONDS, stop)


def _take(store: Store, messages: list[Message]) -> None:
    refusals = {}
    for message in messages:
        # The time tells apart the messages of a topic that was deleted and made again.
        key = key_of(message.place, message.timestamp, content_hash(message.value))
        if not store.logs.labels.log.stored([key]) and (cause := _refusal(store, message.value, key)):
            refusals[key] = f"{message.place} was skipped: {cause[:_MOST_CHARACTERS]}"
    # One event for each poll, so that a flood of bad messages is no flood of events.
    if refusals:
        text = "\n".join(refusals.values())
        store.logs.events.add([Event(key=key_of(*refusals), line=None, kind="refusal", message=text)])


def _refusal(store: Store, value: bytes, key: str) -> str | None:
    """Store the label, or say why it cannot be."""
    if len(value) > MAX_MESSAGE_BYTES:
        return f"it has {len(value):,} bytes, and feedback may have {MAX_MESSAGE_BYTES:,}"
    try:
        feedback = Feedback.model_validate_json(value)
        store.models.check_known(feedback.line)
        give(store, feedback, key=key)
    except ValidationError as error:
        return describe(error)
    except (ModelError, PictureError) as error:
        return str(error)
    return None
