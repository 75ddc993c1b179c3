"""Records to store, and real databases to store them in."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from msgspec import structs

from comeagain.engine.calibration import Setup
from comeagain.engine.findings import Detection, Findings
from comeagain.engine.prompt import Passage, Prompt, ToolCall
from comeagain.engine.record import Record
from comeagain.engine.reprompt.report import Candidate, RepromptReport
from comeagain.engine.verdict import Span, Verdict
from comeagain.engine.verify.report import EvidenceReport, SentenceCheck
from comeagain.proxy.store import open_store
from comeagain.proxy.store.rows import RecordRow
from comeagain.runtime.settings import Settings
from support.proxy import free_port, wait_until

SECRET = "zanzibar"
DATABASES = ["sqlite", *(pytest.param(name, marks=pytest.mark.server) for name in ("postgres", "redis"))]


def record(name, owner="ann", flagged=True, age=0.0, text=SECRET, verdict=(), **fields):
    """One that holds `text` in every place where a record can."""
    quoted = {"text": text, "quote": text, "source": text, "explanation": text}
    check = SentenceCheck(start=0, end=8, label="refute", support=0.1, origin="context", **quoted)
    made = Verdict(
        flagged=flagged,
        score={True: 0.9, False: 0.2, None: None}[flagged],
        threshold=0.8,
        detector="default",
        spans=[Span(0, 8, text, 0.9, "location")],
        reprompt=RepromptReport(applied=True, prompt=text, candidates=[Candidate(text=text)]),
        evidence=EvidenceReport(sentences=[check], origins=["context"]),
    )
    whole = Record(
        name,
        owner,
        "model",
        round(time.time() - age, 6),
        structs.replace(made, **dict(verdict)),
        prompt=text,
        answer=text,
        findings=Findings(Detection(score=made.score, inputs=[[0.5, 0.25]], input_set="signals")),
        setup=Setup(evidence="always", trusted=("context",)),
        conversation=Prompt.of(text, context=[text]),
        passages=[Passage(text, text, "web")],
        calls=[ToolCall("search", text)],
        user=text,
        metadata={"note": text},
        request_id="req_1",
    )
    return structs.replace(whole, **fields).upgraded()


def fill(location, records):
    with closing(open_store(Settings(store=str(location))).database) as database:
        database.open()
        database.write(list(map(RecordRow.of, records)))


def _program(name):
    """Debian keeps the server's programs off the path."""
    path = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    assert path, "PostgreSQL is not installed. .ci/run installs it."
    return str(path)


class Postgres:
    """A server of its own. It refuses to run as root, and no other user may enter pytest's folders."""

    def __init__(self, folder, primary=None):
        self._folder = Path(folder)
        self._options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._port, self._databases = free_port(), 0
        self.url = f"postgresql://test@127.0.0.1:{self._port}"
        flags = ["--username=test", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        command = [_program("initdb"), *flags, "data"]
        if primary:
            flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", primary.url]
            command = [_program("pg_basebackup"), *flags, "--pgdata", "data"]
        subprocess.run(command, check=True, **self._options)

    def start(self):
        flags = ["-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F"]
        self._process = subprocess.Popen([_program("postgres"), *flags], **self._options)
        ready = [_program("pg_isready"), "--quiet", "--dbname", f"{self.url}/postgres"]
        wait_until(lambda: subprocess.run(ready).returncode == 0)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def crash(self):
        """It stops at once, and must recover from its log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def standby(self):
        return postgres_server(self)

    def hand_over_to(self, standby):
        """A switchover: the standby becomes the primary, and this server comes back read-only."""
        self.stop()
        with psycopg.connect(f"{standby.url}/postgres", autocommit=True) as connection:
            connection.execute("SELECT pg_promote()")
        (self._folder / "data" / "standby.signal").touch(0o666)
        self.start()

    def new_database(self):
        """A schema, which is far quicker to make and to remove."""
        self._databases += 1
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA store_{self._databases}")
        return f"{self.url}/postgres?options=-csearch_path%3Dstore_{self._databases}"


@contextmanager
def postgres_server(primary=None):
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder, primary)
        server.start()
        try:
            yield server
        finally:
            server.stop()
