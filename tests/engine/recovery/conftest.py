import json
import sqlite3
from contextlib import closing

import pytest

from asynccontainer.client.blocking import Client
from asynccontainer.settings import sources
from tests.support.agents import kill_agent
from tests.support.driver import make_driver
from tests.support.gate import Watched
from tests.support.site import init_of


class Rig:
    """A real agent with two GPUs, to be killed and started again."""

    def __init__(self, site):
        self.site = site
        site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver", gpus=2).root)

    def start(self):
        self.agent = self.site.start_agent()
        self.client = Client(sources.gather(self.site.settings))

    def kill(self):
        kill_agent(self.site, self.agent)

    def submit(self, spec):
        raw = json.dumps(spec).encode()
        return self.client.submit(raw, "/", "spec", name=None, lifetime="kept")["id"]

    def launch(self, spec, gpus=0):
        id = self.submit({"resources": {"gpus": gpus}} | spec)
        return self.client.call("launched", ref=id)

    def status(self, status):
        return self.client.call("status", ref=status["id"])

    def wait(self, status):
        return self.client.call("wait", ref=status["id"])

    def output(self, status):
        return b"".join(data for _, data in self.client.logs(status["id"]))

    def holders(self):
        return sorted(id for gpu in self.client.call("gpus") for id in gpu["containers"])

    def supervisor(self, status):
        return Watched(init_of(status).ppid())

    def folder(self, status):
        return self.site.state_dir / "containers" / status["id"]

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.site.state_dir / "state.db")) as database, database:
            return database.execute(statement, values).fetchall()

    def edit_record(self, status, change):
        [(stored,)] = self.sql("SELECT value FROM containers WHERE key = ?", status["id"])
        record = json.loads(stored)
        change(record)
        self.sql("REPLACE INTO containers VALUES (?, ?)", status["id"], json.dumps(record))


@pytest.fixture
def rig(site):
    return Rig(site)
