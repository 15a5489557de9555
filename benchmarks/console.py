"""Times the console's pages in Chromium over a large store, and what HTTP adds to an inspection.

    python benchmarks/console.py [--rows 10000000] [--store FOLDER]

The store is that of queries.py: a million rows a day on four lines, and 20 lines of 1,000 versions each.
A further line is fitted on simulated trays, so that there are pictures to review.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import httpx
import numpy as np
from playwright.sync_api import sync_playwright
from queries import build
from reporting import Targets, table

from normalworld.api.demo import commission_simulated
from normalworld.api.inspector import Inspector
from normalworld.api.system import System
from normalworld.console.server import listen, serving_beside
from normalworld.messages import Decision, Image
from normalworld.producers.simulated import PackingLine
from normalworld.progress import silent
from normalworld.recipe import Recipe
from normalworld.settings import ConsoleSettings, Settings
from normalworld.store.store import Store

PAGES = (
    "/",
    "/line?line=line-0",
    "/line?line=line-0&span=day",
    "/line?line=line-0&span=week",
    "/line?line=line-19",
    "/review?line=trays",
    "/drift?line=line-0&span=day",
    "/drift?line=line-0&span=month",
    "/models?line=line-0",
    "/sql",
)
REPEATS = 5
PICTURES = 100


def fit_trays(inspector: Inspector) -> None:
    commission_simulated(inspector, "trays", PackingLine(), 50, Recipe(preset="fast"), silent)


def add_trays(root: Path) -> None:
    with Inspector(Settings(store=root)) as inspector:
        fit_trays(inspector)
        for _ in inspector.decide(islice(PackingLine(1).images("trays"), 100)):
            pass


@contextmanager
def console_over(root: Path) -> Iterator[str]:
    """Yields the address of `normalworld console`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NORMALWORLD_")}
    arguments = [sys.executable, "-m", "normalworld.cli", "console", "--port", "0", "--store", str(root)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment, cwd=root) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def time_pages(root: Path, targets: Targets) -> None:
    """Until the page has loaded, with its charts drawn; for the review, until its heat map has come."""
    rows = []
    with console_over(root) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for path in PAGES:
            times = []
            for _ in range(REPEATS):
                began = time.perf_counter()
                answer = page.goto(address + path)
                if not (answer and answer.ok):
                    sys.exit(f"{path} failed: {page.inner_text('body')}")
                if path.startswith("/review"):
                    page.wait_for_selector("#heat[src]")
                times.append(time.perf_counter() - began)
            rows.append([f"`{path}`", f"{times[0]:.2f}", f"{statistics.median(times):.2f}"])
            targets.at_most(f"{path}, s", statistics.median(times), 1)
    table(["page", "first, s", "median, s"], rows)


def time_http(root: Path, targets: Targets) -> None:
    """Pictures go to one worker by turns over HTTP and straight into its queue."""
    # With no samples, no refit runs meanwhile.
    settings, images = Settings(store=root, token_sample=0), PackingLine(2).images("trays")
    with (
        Inspector(settings) as inspector,
        listen(ConsoleSettings(port=0)) as listener,
        ExitStack() as stack,
    ):
        fit_trays(inspector)
        system = stack.enter_context(System.running(inspector, threading.Event()))
        address = stack.enter_context(serving_beside(system, listener))
        client = stack.enter_context(httpx.Client(base_url=address, trust_env=False, timeout=60))

        def straight(image: Image) -> Decision:
            return system.exchange.submit(image).result()

        def posted(image: Image) -> Decision:
            answer = client.post("/api/inspect", params={"line": image.line}, content=image.data)
            return Decision.model_validate_json(answer.raise_for_status().text)

        turns = [[trip(way, next(images)) for way in (straight, posted)] for _ in range(PICTURES)]
    direct, http = np.median(turns, axis=0)
    rows = [[name, *(f"{ms:.1f}" for ms in times)] for name, times in [("queue", direct), ("HTTP", http)]]
    table(["sent by", "median ms to the answer", "of which not queueing and scoring"], rows)
    targets.at_most("added by HTTP, ms", http[1] - direct[1], 15)


def trip(send: Callable[[Image], Decision], image: Image) -> tuple[float, float]:
    """The milliseconds in all, and without those from queue to verdict, which vary by more than HTTP adds."""
    began = time.perf_counter()
    decision = send(image)
    seconds = time.perf_counter() - began
    assert decision.sent_at
    return 1000 * seconds, 1000 * (seconds - (decision.decided_at - decision.sent_at).total_seconds())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--store", type=Path, help="Keep the store here. It is built if it does not exist.")
    arguments, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.store or Path(scratch, "store")).absolute()
        if not root.exists():
            build(root, arguments.rows)
            add_trays(root)
        print(f"{Store(root).query('SELECT count(*) FROM inspections')[0][0].as_py():,} rows\n")
        time_pages(root, targets)
        time_http(Path(scratch, "small"), targets)
    targets.conclude()


if __name__ == "__main__":
    main()
