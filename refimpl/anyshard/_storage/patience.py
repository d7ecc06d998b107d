"""When to send a failed request again. obstore tells failures apart only in their messages."""

from __future__ import annotations

import random
import re
import time

from anyshard._errors import log
from anyshard._storage.connection import Connection
from anyshard._threads import is_called_off

_PASSING = re.compile(r"status code: (5(?!01)\d\d|429|408)|RequestTimeout|HTTP error: (?!builder)")
_NO_CREDENTIALS = re.compile(r"169\.254\.169\.254|metadata\.google\.internal")
_OTHER_REGION = re.compile(r"redirect without LOCATION|AuthorizationHeaderMalformed")
_SILENT_SECONDS = 10
_METADATA_RETRIES = 3  # Off the cloud there is no such service, however long one waits.
_jitter = random.Random()  # The global one is the job's, and a save must not draw from it.


class Patience:
    """For one request."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._began = time.monotonic()
        self._retries = 0
        self._has_moved = self._has_warned = False

    def waits_after(self, error: Exception) -> bool:
        """Pause if another try is worth making, and say whether it is."""
        said, limits = message_of(error), self._connection.retries
        if _OTHER_REGION.search(said) and not self._has_moved:
            self._has_moved = True
            return self._connection.follow_region()
        waited = time.monotonic() - self._began
        most = _METADATA_RETRIES if _NO_CREDENTIALS.search(said) else limits["max_retries"]
        is_over = self._retries >= most or waited > limits["retry_timeout"].total_seconds()
        if is_over or not is_passing(error):
            return False
        if waited > _SILENT_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning("still trying: %.300s", " ".join(said.split()))
        pauses = limits["backoff"]
        longest = min(pauses["init_backoff"] * 2 ** min(self._retries, 20), pauses["max_backoff"])
        until = time.monotonic() + longest.total_seconds() * _jitter.uniform(0.5, 1)
        while not is_called_off() and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
        self._retries += 1
        return not is_called_off()


def is_passing(error: Exception) -> bool:
    return bool(_PASSING.search(message_of(error)))


def message_of(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0]
