"""Apache Kafka's official jars, fetched through Maven once and kept in the user's cache."""

import hashlib
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from normalworld.errors import TransportError

log = logging.getLogger(__name__)

_POM = Path(__file__).with_name("broker_pom.xml")


def broker_jars() -> Path:
    pom = _POM.read_bytes()
    cache = platformdirs.user_cache_path("normalworld")
    jars = cache / f"kafka-{hashlib.sha256(pom).hexdigest()[:12]}"
    if jars.is_dir():
        return jars
    maven = shutil.which("mvn")
    if not maven:
        raise TransportError("the local broker needs Maven once, to fetch Kafka: install it (`mvn`)")
    log.info("Fetching Apache Kafka through Maven into %s", jars)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        Path(scratch, "pom.xml").write_bytes(pom)
        fetch = subprocess.run(
            [maven, "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=jars"],
            cwd=scratch,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if fetch.returncode:
            raise TransportError(f"Maven could not fetch Kafka:\n{(fetch.stdout + fetch.stderr)[:2000]}")
        try:
            Path(scratch, "jars").rename(jars)
        except OSError:
            # Another process may have got there first.
            if not jars.is_dir():
                raise
    return jars
