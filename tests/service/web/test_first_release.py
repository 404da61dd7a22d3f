"""The page of a node that starts on the first release's job log."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from contournode.storage.trend import trend
from tests.service.web.served import Served


@pytest.mark.slow
def test_its_jobs_are_found_shown_scored_and_audited(tmp_path):
    served = Served(tmp_path)
    served.data.root.mkdir()
    with closing(sqlite3.connect(served.data.database)) as database:
        database.executescript(Path(__file__).with_name("first_job_log.sql").read_text())

    def scores():
        with served.node.job_log.read() as session:
            return [(row["scores"], row["mean_score"]) for row in trend(session)]

    with served:
        found = served.get(served.get("/search", {"patient": "rt-2"}, Origin=served.url).headers["Location"]).text
        assert "RT-2" in found and "RT-1" not in found and ">partial<" in found
        assert "<b>4</b> <bdi>dr a</bdi>" in served.get("/jobs/1").text
        assert scores() == [(1, 4)]
        assert served.press({"id": 1}, "score", reviewer="DR A", **{"score:Heart": 5}).status == 303
        assert scores() == [(1, 5)]
        assert "scored" in served.get("/audit?job=1").text
        assert "jobs resend 2" in served.get("/jobs/2").text
