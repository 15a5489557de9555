import re
from pathlib import Path

import pytest

from normalworld.errors import SettingsError
from normalworld.settings import (
    ConsoleSettings,
    JobSettings,
    KafkaSettings,
    LineSettings,
    Settings,
    load_settings,
)

pytestmark = pytest.mark.usefixtures("workplace")

PASSWORD = "correct-horse"


def write(text, encoding="utf-8"):
    Path("normalworld.toml").write_bytes(text.encode(encoding))


def refusal():
    with pytest.raises(SettingsError) as refused:
        load_settings()
    return str(refused.value)


def test_flags_come_before_variables_and_variables_before_the_file(monkeypatch):
    write('store = "file"\nbroker = "file:1"\nbatch_size = 3\n[kafka]\ngroup = "file"\npartitions = 5\n')
    monkeypatch.setenv("NORMALWORLD_STORE", "variable")
    monkeypatch.setenv("NORMALWORLD_BROKER", "variable:1")
    monkeypatch.setenv("NORMALWORLD_KAFKA__GROUP", "variable")
    settings = load_settings(store="flag", broker=None)
    assert (settings.store, settings.broker, settings.batch_size) == (Path("flag"), "variable:1", 3)
    assert (settings.kafka.group, settings.kafka.partitions) == ("variable", 5)


def test_an_empty_variable_and_the_tests_own_change_nothing(monkeypatch):
    monkeypatch.setenv("NORMALWORLD_STORE", "")
    monkeypatch.setenv("NORMALWORLD_TEST_BROKER", "elsewhere:1")
    assert load_settings().model_dump() == Settings().model_dump()


def test_a_file_saved_on_windows_is_read():
    write('store = "Prüfung"\r\n[lines."Linie Ä"]\r\ndeadline_ms = 250\r\n', "utf-8-sig")
    settings = load_settings()
    assert (settings.store, settings.lines["Linie Ä"].deadline_ms) == (Path("Prüfung"), 250)


def test_a_tilde_is_the_home_folder():
    write('store = "~/store"')
    assert load_settings().store == Path.home() / "store"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 2", "there is no setting 'batchsize'; the nearest is 'batch_size'"),
        ("[kafka]\npartition = 2", "kafka: there is no setting 'partition'; the nearest is 'partitions'"),
        ("[lines.a]\ndeadline = 2", "lines.a: there is no setting 'deadline'; the nearest is 'deadline_ms'"),
        ("[jobs]\nrefit = 2", "jobs: there is no setting 'refit'; the nearest is 'refit_minutes'"),
        ("[console]\nprot = 2", "console: there is no setting 'prot'; the nearest is 'port'"),
        ("[kafak]\npartitions = 2", "there is no setting 'kafak'; the nearest is 'kafka'"),
        ("partitions = 2", "'partitions' belongs under [kafka]"),
        ("[kafka]\nstore = 'x'", "kafka: 'store' belongs above the first section"),
        ("[routes]\ncamera = 'caps'\nstore = 'x'", "routes: 'store' belongs above the first section"),
        ("[lines]\ndeadline_ms = 2", "lines: 'deadline_ms' belongs under [lines.NAME]"),
        ("[lines.'caps ']\npromote = false", "cannot name a line"),
        ("[routes]\ncamera = ''", "routes.camera: this cannot name a line"),
        ('store = "D:\\new\\trays"', "store: give a path, in single quotes if it has backslashes"),
        ('store = ""', "store: give a path"),
        ("webhook = 'plant.example/hook'", "webhook: give an address that starts with http://"),
        ("[jobs]\nrefit_minutes = nan", "jobs.refit_minutes: Input should be"),
        ("batch_size = 0", "batch_size: Input should be greater than 0"),
        ('device = "gpu"', "device: give auto, cpu, cuda or cuda:N"),
        ("store = my folder", "normalworld.toml cannot be read as TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message):
    write(text)
    assert message in refusal()


def test_a_file_in_another_encoding_is_refused():
    write('store = "x"', "utf-16")
    assert "UTF-8" in refusal()


@pytest.mark.parametrize(
    ("variable", "nearest"),
    [
        ("NORMALWORLD_BROKERS", "NORMALWORLD_BROKER"),
        ("NORMALWORLD_KAFKA_GROUP", "NORMALWORLD_KAFKA__GROUP"),
        ("NORMALWORLD_KAFKA__GRUOP", "NORMALWORLD_KAFKA__GROUP"),
        ("NORMALWORLD_LINES__TRAYS__DEADLINE", "deadline_ms"),
    ],
)
def test_a_mistyped_variable_is_refused_with_the_nearest_name(monkeypatch, variable, nearest):
    monkeypatch.setenv(variable, "1")
    assert refusal().endswith(f"the nearest is {nearest!r}")


def test_variables_set_a_deadline(monkeypatch):
    monkeypatch.setenv("NORMALWORLD_LINES__TRAYS__DEADLINE_MS", "250")
    monkeypatch.setenv("NORMALWORLD_LINES", '{"Line A": {"deadline_ms": 40}}')
    deadlines = {name: line.deadline_ms for name, line in load_settings().lines.items()}
    assert deadlines == {"trays": 250, "Line A": 40}


@pytest.mark.parametrize("password", [PASSWORD, "0012345", "1e3", "null", '{"a": 1}'])
def test_a_password_is_taken_as_typed_and_not_shown(monkeypatch, password):
    monkeypatch.setenv("NORMALWORLD_KAFKA__SASL_PLAIN_PASSWORD", password)
    kafka = load_settings().kafka
    assert kafka.sasl_plain_password.get_secret_value() == password
    assert password not in repr(kafka)


@pytest.mark.parametrize(
    "text",
    [
        f'[kafka]\nsasl_password = "{PASSWORD}"',
        f'sasl_plain_password = "{PASSWORD}"',
        f'broker = "ann:{PASSWORD}@kafka:9092"',
        f'webhook = "ftp://plant.example/{PASSWORD}"',
        f'webhook = "https://ann:{PASSWORD}/hook"',
        f'[routes]\nwebhook = "https://plant.example/{PASSWORD}"',
        f'[console]\ntoken = ["{PASSWORD}"]',
        f'[kafka]\nsasl_plain_password = ["{PASSWORD}"]',
        f"[kafka]\nsasl_plain_password = {PASSWORD}",
        f'[kafka]\nsasl_plain_password = "{PASSWORD}"\npartitions = 0',
    ],
)
def test_an_error_in_the_file_shows_no_password(text):
    write(text)
    assert PASSWORD not in refusal()


@pytest.mark.parametrize("variable", ["NORMALWORLD_KAFKA", "NORMALWORLD_KAFKA__PASSWORD"])
def test_an_error_in_a_variable_shows_no_password(monkeypatch, variable):
    monkeypatch.setenv(variable, f'{{"sasl_plain_password": "{PASSWORD}"')
    assert PASSWORD not in refusal()


def test_an_error_in_python_shows_no_password():
    with pytest.raises(ValueError, match="the nearest is") as refused:
        KafkaSettings(password=PASSWORD)
    assert PASSWORD not in str(refused.value)


@pytest.mark.parametrize(
    ("heading", "section"),
    [
        ("General", Settings),
        ("`[lines.NAME]`", LineSettings),
        ("`[kafka]`", KafkaSettings),
        ("`[jobs]`", JobSettings),
        ("`[console]`", ConsoleSettings),
    ],
)
def test_the_manual_has_every_setting_of_each_section_and_no_other(heading, section):
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    part = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", part, re.MULTILINE)))
    sections = re.findall(r"^## `\[(\w+)", page, re.MULTILINE)
    assert sorted(documented) == sorted(section.model_fields.keys() - sections)
