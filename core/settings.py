"""Settings, from flags, `NORMALWORLD_*` variables and `normalworld.toml`, in that order."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict
from pydantic_settings import SettingsError as SourceError

from normalworld.errors import SettingsError

SETTINGS_FILE = Path("normalworld.toml")
MAX_LINE_NAME_BYTES = 80
_PREFIX = "NORMALWORLD_"
# Read by the tests, which pass their variables on to the commands that they run.
_TEST_VARIABLE = "NORMALWORLD_TEST_BROKER"

_YEAR_MINUTES = 366 * 24 * 60

Positive = Annotated[int, Field(gt=0)]
Minutes = Annotated[float, Field(gt=0, le=_YEAR_MINUTES)]
Port = Annotated[int, Field(ge=0, le=65535)]
TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


def _check_path(given: Any) -> Any:
    if isinstance(given, str) and (not given or re.search(r"[\x00-\x1f]", given)):
        raise ValueError("give a path, in single quotes if it has backslashes")
    # No shell expands the `~` of a path in the settings file.
    return os.path.expanduser(given) if isinstance(given, str | Path) else given  # noqa: PTH111


UserPath = Annotated[Path, BeforeValidator(_check_path)]


def _check_broker(broker: str) -> str:
    # Errors and logs name the broker.
    if "@" in broker:
        raise ValueError("give HOST:PORT alone, and the login as kafka.sasl_plain_username and its password")
    return broker


def _check_webhook(webhook: SecretStr) -> SecretStr:
    address = webhook.get_secret_value()
    plain = re.fullmatch(r"[!-~]+", address)
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return webhook
    raise ValueError("give an address that starts with http:// or https://, with spaces and the like as %XX")


def _check_box(box: tuple[float, float, float, float]) -> tuple[float, float, float, float]:
    left, top, right, bottom = box
    if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise ValueError("give left, top, right and bottom as fractions from 0 to 1, such as 0.1,0.2,0.9,0.8")
    return box


# Left, top, right and bottom, as fractions of the upright picture.
Box = Annotated[tuple[float, float, float, float], AfterValidator(_check_box)]
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


def _check_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", device):
        raise ValueError("give auto, cpu, cuda or cuda:N")
    return device


_LINE_NAME_RULE = f"use 1 to {MAX_LINE_NAME_BYTES} bytes of printable text, with no space at either end"


def _is_line_name(line: str) -> bool:
    return line.isprintable() and line == line.strip() and 0 < len(line.encode()) <= MAX_LINE_NAME_BYTES


def check_line_name(line: str) -> str:
    if not _is_line_name(line):
        raise SettingsError(f"{line[:100]!r} cannot name a line: {_LINE_NAME_RULE}")
    return line


def _check_line_setting(line: str) -> str:
    if not _is_line_name(line):
        raise ValueError(f"this cannot name a line: {_LINE_NAME_RULE}")
    return line


LineName = Annotated[str, AfterValidator(_check_line_setting)]


def _misplaced(name: str) -> str | None:
    """Where a setting of this name belongs. In TOML, a line under a section's heading is part of it."""
    places: dict[str, type[Section]] = {
        "above the first section": Settings,
        "under [lines.NAME]": LineSettings,
    }
    places |= {f"under [{heading}]": section for heading, section in _SECTIONS.items()}
    return next(
        (f"{name!r} belongs {place}" for place, kind in places.items() if name in kind.model_fields), None
    )


def _unknown(name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    (nearest,) = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
    return f"there is no setting {name!r}; the nearest is {spellings[nearest]!r}"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(_misplaced(name) or _unknown(name, cls.model_fields))
        return given


class KafkaSettings(Section):
    """Topics, and the security settings that pass through to kafka-python under the same names."""

    images_topic: TopicName = "normalworld.images"
    decisions_topic: TopicName = "normalworld.decisions"
    events_topic: TopicName = "normalworld.events"
    feedback_topic: TopicName = "normalworld.feedback"
    # Workers also read images from these, such as one topic for each camera.
    more_images_topics: tuple[TopicName, ...] = ()
    group: str = "normalworld.workers"
    # These apply when a topic is created. No more workers than partitions get images.
    partitions: Positive = 12
    replication_factor: Positive | None = None
    images_retention_bytes: Positive = 12 * 2**30

    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    sasl_mechanism: str | None = None
    sasl_plain_username: str | None = None
    sasl_plain_password: SecretStr | None = None
    ssl_cafile: UserPath | None = None
    ssl_certfile: UserPath | None = None
    ssl_keyfile: UserPath | None = None
    ssl_password: SecretStr | None = None
    ssl_check_hostname: bool = True


class LineSettings(Section):
    # A decision made later than this after the image was sent is marked `late`.
    deadline_ms: Positive | None = None
    # If not, a candidate that passes its checks still waits for `approve`.
    promote: bool = True
    # No picture for this long raises an alert. With 0, none does.
    silent_minutes: Annotated[float, Field(ge=0, le=_YEAR_MINUTES)] = 30.0


class JobSettings(Section):
    """How often each job is due."""

    recalibrate_minutes: Minutes = 60.0
    refit_minutes: Minutes = 240.0
    drift_minutes: Minutes = 5.0
    compact_minutes: Minutes = 60.0
    expire_minutes: Minutes = 60.0


class ConsoleSettings(Section):
    host: str = "127.0.0.1"
    port: Port = 8080
    # Needed on any address but loopback.
    token: SecretStr | None = None
    # Further names that browsers reach the console by.
    allowed_hosts: tuple[str, ...] = ()


_SECTIONS: dict[str, type[Section]] = {
    "kafka": KafkaSettings,
    "jobs": JobSettings,
    "console": ConsoleSettings,
}


class Settings(Section):
    store: UserPath = Path("normalworld-store")
    # `host:port`, or several with commas between. Without it, images pass through a queue in memory.
    broker: Annotated[str, AfterValidator(_check_broker)] | None = None
    kafka: KafkaSettings = KafkaSettings()
    lines: dict[LineName, LineSettings] = {}
    # The line of images that name none, by their `camera` header or else their topic.
    routes: dict[str, LineName] = {}
    jobs: JobSettings = JobSettings()
    console: ConsoleSettings = ConsoleSettings()
    # Each event is posted here. Such addresses often hold a secret.
    webhook: Annotated[SecretStr, AfterValidator(_check_webhook)] | None = None
    # Where `worker` and `scheduler` serve their metrics and health checks.
    metrics_host: str = "127.0.0.1"
    metrics_port: Port | None = None
    log_format: Literal["text", "json"] = "text"

    device: Annotated[str, AfterValidator(_check_device)] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    # A folder with the encoders, for plants that cannot reach the model hub.
    weights: UserPath | None = None

    # A batch closes at this size (by default one that suits the device), or this long after its first image.
    batch_size: Positive | None = None
    batch_wait_ms: Annotated[float, Field(ge=0, le=10_000)] = 2.0

    max_image_bytes: Annotated[int, Field(gt=0, le=2**30)] = 64 * 2**20
    # Pictures sent by reference lie under this folder.
    picture_root: UserPath | None = None
    # How many lines one worker keeps loaded.
    max_lines: Positive = 100
    # How many recent pictures of each line keep their tokens, and the time between two of them.
    token_sample: Annotated[int, Field(ge=0)] = 2000
    sample_seconds: Annotated[float, Field(ge=0, le=86_400)] = 10.0

    @field_validator("lines", "routes", mode="before")
    @classmethod
    def _refuse_misplaced_settings(cls, given: Any) -> Any:
        """These sections take any name, so a setting that slipped under their heading would be ignored."""
        for name, value in given.items() if isinstance(given, dict) else ():
            if not isinstance(value, dict | LineSettings) and (place := _misplaced(name)):
                raise ValueError(place)
        return given

    def of_line(self, line: str | None) -> LineSettings:
        return self.lines.get(line or "") or LineSettings()


class _Sources(Settings, BaseSettings):
    """`Settings` filled from the surroundings. `Settings` itself holds only what it is given."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True, frozen=True
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        text = SETTINGS_FILE.read_text(encoding="utf-8-sig") if SETTINGS_FILE.exists() else ""
        return init_settings, env_settings, InitSettingsSource(settings_cls, tomllib.loads(text))


def describe(error: ValidationError) -> str:
    """What is wrong, without pydantic's quotation of the input, which may hold a password."""
    return "; ".join(
        ": ".join(
            filter(None, [".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")])
        )
        for problem in error.errors()
    )


def _refuse_unknown_variables() -> None:
    """pydantic-settings passes over a variable that names no setting."""
    names = [*Settings.model_fields]
    names += [f"{prefix}__{name}" for prefix, section in _SECTIONS.items() for name in section.model_fields]
    known = [_PREFIX + name.upper() for name in names]
    for variable in os.environ:
        name = variable.upper()
        # The names of lines are the user's own. `LineSettings` checks what follows them.
        exempt = name == _TEST_VARIABLE or name.startswith((f"{_PREFIX}LINES__", f"{_PREFIX}ROUTES__"))
        if name.startswith(_PREFIX) and name not in known and not exempt:
            raise SettingsError(_unknown(variable, known))


def load_settings(**flags: Any) -> Settings:
    """Merge flags, variables and the settings file. A flag of `None` was not given."""
    _refuse_unknown_variables()
    try:
        return _Sources(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        raise SettingsError(describe(error)) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise SettingsError(f"{SETTINGS_FILE} cannot be read as TOML in UTF-8: {error}") from None
    except SourceError as error:
        raise SettingsError(f"a NORMALWORLD_* variable cannot be read: {error}") from None
