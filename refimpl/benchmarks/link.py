"""A slow network on loopback: a TCP relay, in a process of its own, that delays and meters bytes.

with link(server_port, round_trip=0.03, up=1e9, down=1e9) as port:
    ...  # connect to 127.0.0.1:port
"""

from __future__ import annotations

import asyncio
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

_WINDOW_BYTES = 2**23  # under way on one connection, as far as TCP's window lets them


@contextmanager
def link(port: int, *, round_trip: float = 0, up: float = 0, down: float = 0) -> Iterator[int]:
    """Give a port that leads to `port`. Opening a connection takes no round trip.

    Args:
        round_trip: in seconds, half of them each way.
        up, down: bits per second to and from the server, for all connections together. 0 is no
            limit.
    """
    command = [sys.executable, __file__, *map(str, (port, round_trip, up, down))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        assert relay.stdout is not None
        yield int(relay.stdout.readline())


class _Wire:
    """One direction, on which the bytes of all connections queue."""

    def __init__(self, delay: float, bits_per_second: float) -> None:
        self._delay = delay
        self._seconds_per_byte = 8 / bits_per_second if bits_per_second else 0
        self._free_at = 0.0

    def arrival(self, nbytes: int) -> float:
        self._free_at = max(self._free_at, time.monotonic()) + nbytes * self._seconds_per_byte
        return self._free_at + self._delay


class _End(asyncio.Protocol):
    """One socket. What it receives goes over `wire`, and out of the `other` socket."""

    other: _End
    transport: asyncio.Transport

    def __init__(self, wire: _Wire) -> None:
        self._wire = wire
        self._queue: deque[tuple[float, bytes]] = deque()  # No bytes stand for the close.
        self._queued_bytes = 0
        self.is_full = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.pause_reading()  # until the other socket is there

    def data_received(self, data: bytes) -> None:
        self._queue.append((self._wire.arrival(len(data)), data))
        self._queued_bytes += len(data)
        if len(self._queue) == 1:
            self._deliver()
        else:
            self.regulate()

    def connection_lost(self, error: Exception | None) -> None:
        self.data_received(b"")

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        self.other.regulate()

    def regulate(self) -> None:
        if self.other.is_full or self._queued_bytes > _WINDOW_BYTES:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _deliver(self) -> None:
        while self._queue and self._queue[0][0] <= time.monotonic():
            _, data = self._queue.popleft()
            self._queued_bytes -= len(data)
            if not data:
                self.other.transport.close()
            elif not self.other.transport.is_closing():
                self.other.transport.write(data)
        if self._queue:
            asyncio.get_running_loop().call_at(self._queue[0][0], self._deliver)
        self.regulate()


async def _relay(port: int, up: _Wire, down: _Wire) -> None:
    loop, joining = asyncio.get_running_loop(), set()

    async def join(client: _End) -> None:
        server = _End(down)
        client.other, server.other = server, client
        try:
            await loop.create_connection(lambda: server, "127.0.0.1", port)
        except OSError:
            client.other = client
            client.transport.close()
        else:
            client.regulate()
            server.regulate()

    def accept() -> _End:
        joining.add(task := loop.create_task(join(client := _End(up))))
        task.add_done_callback(joining.discard)
        return client

    listener = await loop.create_server(accept, "127.0.0.1", 0, backlog=1024)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends with its parent, however that ends.


if __name__ == "__main__":
    port, round_trip, up, down = map(float, sys.argv[1:])
    asyncio.run(_relay(int(port), _Wire(round_trip / 2, up), _Wire(round_trip / 2, down)))
