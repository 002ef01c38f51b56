"""Posts incidents to a Slack-compatible webhook, from a thread that nothing waits for."""

import html
import json
import logging
import threading
import urllib.error
import urllib.request
from collections import deque
from http.client import HTTPException
from urllib.parse import urlsplit

from guard.errors import UsageError
from guard.records import Action, Incident
from guard.text.messages import parse

log = logging.getLogger(__name__)

_QUEUED = 1000
_INCIDENTS_PER_MESSAGE = 10
_INCIDENT_CHARS = 1500
_PAUSE_SECONDS = 1.0  # Slack takes one message a second
_TRIES = 3
_POST_SECONDS = 5.0
_FLUSH_SECONDS = 2.0


class Webhook:
    """A burst becomes one message, with its halts first. The URL is a secret, and is never logged."""

    def __init__(self, url: str) -> None:
        self._url = _checked(url.strip())
        self._halts: deque[str] = deque(maxlen=_QUEUED)
        self._others: deque[str] = deque(maxlen=_QUEUED)
        self._wake = threading.Event()
        self._closing = threading.Event()
        self.failures = 0
        self._thread = threading.Thread(target=self._run, name="guard-webhook", daemon=True)
        self._thread.start()

    def notify(self, run: str, incident: Incident) -> None:
        actions = ", ".join(incident.actions) or "warning"
        line = parse(f"{run} [{actions}] {incident}").without_details[:_INCIDENT_CHARS]
        # Slack's own escaping, which keeps a `<!channel>` in a user's text from ringing everyone.
        (self._halts if Action.HALT in incident.actions else self._others).append(
            html.escape(line, quote=False)
        )
        self._wake.set()

    def close(self) -> None:
        """Give the last message, which is often the halt, a moment to leave."""
        self._closing.set()
        self._wake.set()
        self._thread.join(_FLUSH_SECONDS)

    def _run(self) -> None:
        while self._halts or self._others or not self._closing.is_set():
            self._wake.clear()
            text = self._next_message()
            if text:
                self._deliver(text)
                self._closing.wait(_PAUSE_SECONDS)
            elif not self._closing.is_set():
                self._wake.wait()

    def _next_message(self) -> str:
        lines = [self._halts.popleft() for _ in range(min(len(self._halts), _INCIDENTS_PER_MESSAGE))]
        others = [self._others.popleft() for _ in range(len(self._others))]
        room = _INCIDENTS_PER_MESSAGE - len(lines)
        rest = [f"... and {len(others) - room} more: see `guard incidents`"] if len(others) > room else []
        return "\n".join(lines + others[:room] + rest)

    def _deliver(self, text: str) -> None:
        body = json.dumps({"text": text}).encode()
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        for attempt in range(_TRIES):
            try:
                with urllib.request.urlopen(request, timeout=_POST_SECONDS):
                    return
            except urllib.error.HTTPError as error:
                problem = f"HTTP {error.code}"
                if error.code < 500 and error.code != 429:
                    break
            except (OSError, HTTPException, ValueError) as error:
                problem = type(getattr(error, "reason", error)).__name__
            if attempt == _TRIES - 1 or self._closing.wait(_PAUSE_SECONDS * 2**attempt):
                break
        self.failures += 1
        log.log(logging.WARNING if self.failures == 1 else logging.DEBUG, "the webhook failed: %s", problem)


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return url
    except ValueError:
        pass
    raise UsageError("GUARD_WEBHOOK must be an http:// or https:// URL")
