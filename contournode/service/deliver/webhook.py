"""Telling a chat room or a pager that a job has failed.

It follows the job log on a thread of its own, so nothing waits for it, and a failure is still reported after a restart.
"""

import base64
import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, Request, build_opener

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from contournode import __version__
from contournode.config import DestinationTls
from contournode.network.tls import client_context, describe_failure
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.states import JobState
from contournode.storage.tables import JobEvent

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
FIRST_PAUSE_SECONDS = 2
LONGEST_PAUSE_SECONDS = 300
GIVE_UP_SECONDS = 24 * 3600
_TEAMS_HOSTS = (".logic.azure.com", ".api.powerplatform.com", ".powerautomate.com", ".webhook.office.com")


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow one with a GET that has no body, and call that a success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def body_for(host: str, message: dict[str, Any]) -> dict[str, Any]:
    """Teams answers 2xx and drops a body with no adaptive card. Google Chat and Discord each want one key."""
    text = message["text"]
    if host.endswith(_TEAMS_HOSTS):
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [{"type": "TextBlock", "text": text, "wrap": True}]}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
        return {**message, "type": "message", "attachments": [attachment]}
    return {"chat.googleapis.com": {"text": text}, "discord.com": {"content": text}}.get(host, message)


def _newest_event_id(session: Session) -> int:
    return session.scalar(select(func.max(JobEvent.id))) or 0


class Webhook:
    def __init__(
        self, url: str, node_name: str, data: DataFolder, job_log: JobLog, clock: Callable[[], float] = time.time
    ) -> None:
        parts = urlsplit(url)
        credentials, _, address = parts.netloc.rpartition("@")  # urllib would take them for part of the host's name
        self._url = parts._replace(netloc=address).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": f"contournode/{__version__}"}
        if credentials:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote(credentials).encode()).decode()}"
        self._opener = build_opener(_NoRedirects, HTTPSHandler(context=client_context(DestinationTls())))
        self._host = parts.hostname or ""
        self._node_name = node_name
        self._data = data
        self._job_log = job_log
        self._clock = clock
        self._bookmark = data.root / "webhook.json"
        self._pause_seconds = self._due_at = 0.0
        with job_log.read() as session:
            self._last_event_id = _newest_event_id(session)
        # A new webhook is told no old news. A job log restored from a backup may end before the bookmark.
        if self._bookmark.exists():
            self._last_event_id = min(self._last_event_id, json.loads(self._bookmark.read_bytes())["last_event_id"])
        else:
            self._move_past(self._last_event_id)

    def step(self) -> bool:
        """Try the oldest failure that has not been reported, and say whether that settled it."""
        if self._clock() < self._due_at:
            return False
        with self._job_log.read() as session:
            failures = select(JobEvent).where(JobEvent.id > self._last_event_id, JobEvent.state == JobState.FAILED)
            failure = session.scalar(failures.order_by(JobEvent.id).limit(1))
            if failure is None:
                self._last_event_id = _newest_event_id(session)  # or every step would read them all again
                return False
            before = select(JobEvent.state).where(JobEvent.job_id == failure.job_id, JobEvent.id < failure.id)
            message = self._message(failure, session.scalar(before.order_by(JobEvent.id.desc()).limit(1)))
        if problem := self._post(message):
            if self._clock() - failure.at < GIVE_UP_SECONDS:
                if not self._pause_seconds:
                    log.warning(
                        "The webhook was not told of job %d (%s); the node keeps trying.", failure.job_id, problem
                    )
                self._pause_seconds = min(2 * self._pause_seconds or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
                self._due_at = self._clock() + self._pause_seconds
                return False
            log.error("Gave up telling the webhook of job %d (%s); check url under [webhook].", failure.job_id, problem)
        self._pause_seconds = 0
        self._move_past(failure.id)
        return True

    def _message(self, failure: JobEvent, stage: JobState | None) -> dict[str, Any]:
        """Without the reason, which may quote a UID or another system's words: this may leave the hospital."""
        job_id = failure.job_id
        return {
            "text": f"Job {job_id} failed on {self._node_name}; `contournode jobs show {job_id}` says why.",
            "event": "job_failed",
            "event_id": failure.id,
            "node": self._node_name,
            "job_id": job_id,
            "stage": stage,
            "at": datetime.fromtimestamp(failure.at, UTC).isoformat(timespec="seconds"),
        }

    def _post(self, message: dict[str, Any]) -> str | None:
        """What went wrong, never with the URL, which is often a secret."""
        try:
            request = Request(self._url, json.dumps(body_for(self._host, message)).encode(), self._headers)
            self._opener.open(request, timeout=TIMEOUT_SECONDS).close()
        except HTTPError as error:
            error.close()
            return f"it answered {error.code}"
        except OSError as error:
            cause = error.reason if isinstance(error, URLError) else error
            return describe_failure(cause if isinstance(cause, OSError) else error)
        except (HTTPException, ValueError):
            return "the address or the answer is not HTTP"
        return None

    def _move_past(self, event_id: int) -> None:
        self._last_event_id = event_id
        self._data.write_json(self._bookmark, {"last_event_id": event_id})
