import os
import shutil

import pytest
from broker_fixture import broker, kafka_settings, own_broker  # noqa: F401
from command_support import normalworld, start  # noqa: F401

from normalworld.producers.simulated import PackingLine
from normalworld.recipe import Recipe
from normalworld.settings import Settings

# torch's threads spin while they wait for each other, which on shared cores makes a fit many times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The tests' models are small, and their batches are the same on every machine.
os.environ.setdefault("OMP_NUM_THREADS", "2")


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty working directory, and none of the developer's own settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.upper().startswith("NORMALWORLD_"):
            monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture(scope="session")
def trays(tmp_path_factory):
    """A folder with 30 good trays in `good`, and in `new` three more and two with defects. Read only."""
    folder, line = tmp_path_factory.mktemp("trays"), PackingLine()
    pictures = {f"good/{number}.jpg": line.picture(number) for number in range(30)}
    pictures |= {f"new/good-{number}.jpg": line.picture(102 + number) for number in range(3)}
    pictures |= {"new/missing.jpg": line.picture(200, "missing"), "new/extra.jpg": line.picture(201, "extra")}
    for name, data in pictures.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="session")
def fitted_store(tmp_path_factory, trays):
    """A store with the line `trays`, fitted once for all tests. Read only: see `tray_store`."""
    from normalworld.api.inspector import Inspector  # Here, so that other tests do not wait for torch.

    folder = tmp_path_factory.mktemp("fitted") / "store"
    with Inspector(Settings(store=folder)) as inspector:
        assert inspector.fit("trays", [trays / "good"], Recipe(preset="fast")).live
    return folder


@pytest.fixture
def tray_store(fitted_store, workplace):
    """A copy of `fitted_store`, where commands look for their store."""
    return shutil.copytree(fitted_store, workplace / Settings().store)
