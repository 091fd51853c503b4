"""Both kinds of storage: SQLite with a folder, and real PostgreSQL with SeaweedFS's S3."""

import json
import os
import secrets
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import obstore.store

from chiasm.runtime.host.machine import free_port
from tests.support.processes import Process, wait_until

TOOLS = Path(__file__).parents[2] / ".tools/stores/bin"
# PostgreSQL refuses to run as root, so root runs it under another number.
AS_A_USER = ["unshare", "--map-user=1000"] if os.geteuid() == 0 else []


def tool(name):
    assert (TOOLS / name).exists(), f"{name} is missing; run scripts/get-stores"
    return TOOLS / name


class Postgres(Process):
    def __init__(self, folder):
        self.port = free_port()
        create = [*AS_A_USER, tool("initdb"), "-D", folder, "-U", "test", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True)
        options = ["-D", folder, "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        super().__init__([*AS_A_USER, tool("postgres"), *options])

    def url(self, database):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def sql(self, database, text):
        command = [tool("psql"), "-qAt", "-v", "ON_ERROR_STOP=1", self.url(database)]
        return subprocess.check_output(command, input=text, text=True).strip()

    def is_ready(self):
        return not subprocess.run([tool("pg_isready"), "-qd", self.url("postgres")]).returncode

    def kill(self):
        self.signal_all(signal.SIGQUIT)  # its backends leave its process group, and so would stay
        self.process.wait()


class Seaweed(Process):
    def __init__(self, folder):
        folder.mkdir()
        user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}]}
        user["actions"] = ["Admin", "Read", "Write", "List"]
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": "test",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1"}
        options |= {"s3.config": folder / "s3.json", "s3.port.iceberg": 0, "s3": "true"}
        options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 64}
        super().__init__([tool("weed"), "server", *(f"-{k}={v}" for k, v in options.items())])

    def bucket(self, prefix):
        config = {name.lower(): value for name, value in self.variables.items()}
        client = {"allow_http": True}
        once = {"max_retries": 0}
        return obstore.store.S3Store(
            "files", prefix=prefix, config=config, client_options=client, retry_config=once
        )

    def is_ready(self):
        """It makes the bucket at the first upload, and may hold the second for 20 seconds."""
        with suppress(httpx.TransportError, obstore.exceptions.BaseError, OSError):
            return httpx.get(self.url).status_code and [
                self.bucket("probe").put(n, b"a") for n in "ab"
            ]


class LocalPlace:
    def __init__(self, folder):
        self.folder, self.variables = folder / "data", {}
        self.options = {"data_dir": self.folder}

    def sql(self, text):
        """Runs a script, or gives a query's one value."""
        with closing(sqlite3.connect(self.folder / "chiasm.sqlite", timeout=30)) as database:
            if text.startswith("SELECT"):
                return str(database.execute(text).fetchone()[0])
            return database.executescript(text)

    @property
    def objects(self):
        return obstore.store.LocalStore(self.folder / "objects", mkdir=True)

    def dump(self):
        with closing(sqlite3.connect(self.folder / "chiasm.sqlite", timeout=30)) as database:
            return "\n".join(database.iterdump())

    @contextmanager
    def without(self, part):
        assert part == "objects"
        (away := self.folder / "away").parent.joinpath("objects").rename(away)
        (self.folder / "objects").touch()
        try:
            yield
        finally:
            (self.folder / "objects").unlink()
            shutil.move(away, self.folder / "objects")


class SharedPlace:
    def __init__(self, postgres, seaweed):
        self._servers, self._name = (
            {"database": postgres, "objects": seaweed},
            f"t{secrets.token_hex(6)}",
        )
        postgres.sql("postgres", f"CREATE DATABASE {self._name}")
        self.variables, self.objects = seaweed.variables, seaweed.bucket(self._name)
        self.options = {"database_url": postgres.url(self._name)}
        self.options["object_store_url"] = f"s3://files/{self._name}"

    def sql(self, text):
        return self._servers["database"].sql(self._name, text)

    def dump(self):
        command = [tool("pg_dump"), "--no-owner", self.options["database_url"]]
        return subprocess.check_output(command, text=True)

    @contextmanager
    def without(self, part):
        (server := self._servers[part]).kill()
        try:
            yield
        finally:
            server.start()
            wait_until(server.is_ready, 90)


def stored_parts(place):
    """Each object's path and its size."""
    return {meta["path"]: meta["size"] for meta in place.objects.list().collect()}
