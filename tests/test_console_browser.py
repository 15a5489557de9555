"""People at the console, in headless Chromium, against `normalworld run`. Each test has a line of its own."""

import os
import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import pytest
from command_support import Process, wait_until
from console_support import ODD_NAME, PATIENCE_SECONDS, TOKEN, address_of, client_of, copy_version, inspect
from playwright.sync_api import expect, sync_playwright

from normalworld.jobs.feedback import in_force
from normalworld.jobs.pictures import card_of
from normalworld.records import Measurement, Run
from normalworld.store import cookbook
from normalworld.store.store import Store

OPERATOR = "Night <shift>"
expect.set_options(timeout=1000 * PATIENCE_SECONDS)


class Running(NamedTuple):
    address: str
    client: httpx.Client
    store: Store


@pytest.fixture(scope="module")
def running(fitted_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("running")
    root = shutil.copytree(fitted_store, folder / "store")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in [name for name in os.environ if name.upper().startswith("NORMALWORLD_")]:
            patch.delenv(name)
        arguments = ["run", "--port", 0, "--store", root]
        process = Process(arguments, {"NORMALWORLD_CONSOLE__TOKEN": TOKEN}, folder / "run")
    try:
        address = address_of(process)
        with client_of(address, headers={"Authorization": f"Bearer {TOKEN}"}) as client, Store(root) as store:
            yield Running(address, client, store)
        process.child.terminate()
        ended = process.finish()
        assert ended.code == 0, ended.err
        assert TOKEN not in ended.out + ended.err
    finally:
        process.child.kill()
        process.child.wait()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium: on Debian, `apt-get install chromium`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def faults():
    """What went wrong in the browser. A test removes what it caused on purpose."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, running, faults):
    with browser.new_context(base_url=running.address, timezone_id="Asia/Kolkata", locale="en-GB") as context:
        context.set_default_timeout(1000 * PATIENCE_SECONDS)
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        ours = (f"{running.address}/", f"blob:{running.address}/", "data:")
        page.on("request", lambda request: request.url.startswith(ours) or faults.append(request.url))
        page.goto("/sql")
        page.get_by_label("token").fill(TOKEN)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("/sql")
        yield page


@pytest.fixture
def line(running, request):
    name = f"{ODD_NAME} {request.node.name[5:30]}"
    copy_version(running.store, name)
    return name


def visit(page, path, line, **query):
    page.goto(f"{path}?{urlencode({'line': line, **query})}")
    expect(page.locator("h1")).to_have_text(line)


def answer(page, question, text):
    dialog = page.get_by_role("dialog", name=question)
    dialog.get_by_role("textbox").fill(text)
    dialog.get_by_role("textbox").press("Enter")


def reloading(page):
    return page.expect_event("load")


def expect_refusal(faults, page, status):
    while not faults:
        page.wait_for_timeout(20)
    assert str(status) in faults.pop()


def test_review_explains_rejects_and_keys_mark_them_and_undo(page, running, line, trays):
    visit(page, "/review", line)
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    page.goto("/sql")
    for count, name in enumerate(["missing", "extra"], 1):
        data = (trays / f"new/{name}.jpg").read_bytes()
        decision = inspect(running.client, data, line=line, image_id=f"{ODD_NAME} {name}", tag="lot=<i>7")
        assert decision["verdict"] == "reject"
        wait_until(lambda count=count: len(running.store.samples.keys(line, "flagged")) == count)

    def labels():
        given = in_force(running.store, line).values()
        return {each.image_id.split()[-1]: (each.label, each.recorded_by) for each in given}

    visit(page, "/review", line)
    part = page.locator("#part")
    expect(part).to_contain_text(f"{ODD_NAME} extra")
    expect(part).to_contain_text("lot: <i>7")
    expect(part.locator("h2")).to_contain_text(decision["regions"][0]["name"])
    expect(page.locator("#nearest-name")).to_have_text(re.compile(r"^\d+\.jpg$"))
    page.evaluate("Promise.all([...document.images].map((image) => image.decode()))")

    page.keyboard.press("d")
    with reloading(page):
        answer(page, "Who is at the console?", OPERATOR)
    expect(part).to_contain_text(f"{ODD_NAME} missing")
    with reloading(page):
        page.keyboard.press("g")
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    assert labels() == {"extra": ("defective", OPERATOR), "missing": ("good", OPERATOR)}

    for name in ("missing", "extra"):
        with reloading(page):
            page.keyboard.press("u")
        expect(part).to_contain_text(f"{ODD_NAME} {name}")
    assert labels() == {}
    for key, name in [("ArrowRight", "missing"), ("ArrowLeft", "extra")]:
        with reloading(page):
            page.keyboard.press(key)
        expect(part).to_contain_text(f"{ODD_NAME} {name}")
    assert labels() == {}


def test_a_held_version_says_why_and_is_approved_and_rolled_back(page, running, line):
    store, why = running.store, "it passes <b>3</b> known defects"
    version = copy_version(store, line, live=False)
    held = Run(
        line=line, job="refit", started_at=datetime.now(UTC), outcome="held", reason=why, version=version
    )
    store.logs.job_runs.add([held])
    visit(page, "/models", line)
    expect(page.locator(".alert")).to_contain_text(why)

    page.get_by_role("button", name="Approve version 2").click()
    answer(page, "Who is at the console?", OPERATOR)
    page.get_by_role("dialog", name="Make version 2 live").get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.get_by_role("button", name="Approve version 2").click()
    with reloading(page):
        answer(page, "Make version 2 live", "new <supplier>")
    expect(page.locator("#changes")).to_contain_text("new <supplier>")
    assert inspect(running.client, b"", line=line)["model_version"] == 2

    page.get_by_role("button", name="Roll back").click()
    with reloading(page):
        answer(page, "Take version 2 off", "")
    expect(page.get_by_text("Since the rollback")).to_be_visible()
    expect(page.get_by_role("button", name="Roll back")).to_be_hidden()
    changes = [(each.kind, each.version, each.activated_by) for each in store.models.history(line)]
    assert changes[1:] == [("approval", 2, OPERATOR), ("rollback", 1, OPERATOR)]


def test_the_overview_shows_an_alert_unasked_and_takes_a_changeover(page, running, line, trays):
    page.goto("/")
    card = page.locator("article").filter(has=page.get_by_role("link", name=line, exact=True))
    expect(card).to_contain_text("Idle")
    running.store.logs.alerts.open(line, "lens", "the <lens> is dirty")
    expect(card).to_contain_text("Needs attention")
    alert = page.locator(".alert", has_text="<lens> is dirty")
    alert.get_by_role("button", name="Acknowledge").click()
    with reloading(page):
        answer(page, "Who is at the console?", OPERATOR)
    expect(alert).to_contain_text(f"Acknowledged by {OPERATOR}")

    page.get_by_label("Camera or topic").fill(ODD_NAME)
    page.get_by_label("Now shows").select_option(line)
    page.get_by_role("button", name="Change over").click()
    with reloading(page):
        answer(page, "Change the product?", "order 12")
    expect(page.locator("#routes td")).to_contain_text([ODD_NAME, line, OPERATOR, "order 12"])
    decision = inspect(running.client, (trays / "new/good-0.jpg").read_bytes(), tag=f"camera={ODD_NAME}")
    assert (decision["line"], decision["verdict"]) == (line, "accept")
    expect(card).to_contain_text(re.compile(r"Yield\s*100.0"))


def test_the_line_page_follows_parts_in_local_time_and_fits_a_phone(page, running, line, trays):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, "/line", line)
    expect(page.get_by_text("No parts yet")).to_be_visible()
    inspect(running.client, (trays / "new/good-0.jpg").read_bytes(), line=line)
    inspect(running.client, (trays / "new/extra.jpg").read_bytes(), line=line)
    last = inspect(running.client, b"<script>", line=line, image_id=ODD_NAME)

    expect(page.locator("#parts .pill")).to_have_text(["error", "reject", "accept"])
    expect(page.locator("#parts")).to_contain_text(ODD_NAME)
    in_india = datetime.fromisoformat(last["decided_at"]) + timedelta(hours=5.5)
    expect(page.locator("#parts time").first).to_contain_text(f"{in_india:%H:%M:%S}")
    for span in ("latest parts", "week"):
        visit(page, "/line", line, span=span)
        expect(page.locator(".chart canvas")).to_be_visible()
        expect(page.locator("#scores dd")).to_contain_text(["33.3", "3", "1", "1"])
    for path in ("/", "/line", "/review", "/drift", "/models", "/sql"):
        page.goto(f"{path}?{urlencode({'line': line})}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_the_drift_page_names_the_region_that_moved(page, running, line):
    visit(page, "/drift", line)
    expect(page.get_by_text("Nothing measured")).to_be_visible()
    usual, now = card_of(running.store, line, 1).usual, datetime.now(UTC)
    running.store.logs.measurements.add(
        Measurement(
            line=line,
            image_key=f"{rank:032}",
            image_id=str(rank),
            decided_at=now,
            tags={},
            baseline_version=1,
            measures={
                name: values[rank] + 1000 * (name == "row 2, column 3") for name, values in usual.items()
            },
        )
        for rank in range(20)
    )
    expect(page.get_by_text("Row 2, column 3 has moved most")).to_be_visible()
    expect(page.locator(".map g.idle")).to_have_count(15)
    expect(page.locator(".chart canvas")).to_have_count(3)


def test_the_sql_box_answers_downloads_and_refuses(page, running, line, faults):
    inspect(running.client, b"", line=line, image_id="=<img src=x>")
    status = page.locator("#status")
    page.get_by_role("button", name=cookbook.queries()[0].title).click()
    expect(page.locator("#answer")).to_contain_text(line)

    page.get_by_label("Query").fill("SELECT image_id, score FROM inspections WHERE image_id LIKE '=%'")
    page.get_by_label("Query").press("Control+Enter")
    expect(page.locator("#answer td")).to_have_text(["=<img src=x>", "NULL"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert Path(download.value.path()).read_text().splitlines() == ["image_id,score", "'=<img src=x>,"]

    page.get_by_role("button", name="All views").click()
    expect(page.locator("#answer")).to_contain_text("decided_at")
    page.get_by_label("Query").fill("DROP VIEW inspections")
    page.get_by_role("button", name="Run").first.click()
    expect(status).to_contain_text("only one SELECT")
    expect_refusal(faults, page, 400)


def test_signing_out_asks_for_the_token_again_and_a_wrong_one_is_refused(page, faults):
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url(re.compile("/login"))
    page.get_by_label("token").fill("not the token")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_text("not the console's token")).to_be_visible()
    expect_refusal(faults, page, 401)
