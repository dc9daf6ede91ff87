"""The port of an agent that is a server, and the wait until it listens there."""

import contextlib
import random
import socket
import threading
from collections.abc import Callable, Iterator

from lab.plumbing.process import Running

_PORTS = range(20_000, 32_000)  # below those that the system hands out, as to the lab's servers
_taken: set[int] = set()
_choosing = threading.Lock()


@contextlib.contextmanager
def free_port() -> Iterator[int]:
    with _choosing:
        order = random.SystemRandom().sample(_PORTS, 200)
        port = next(each for each in order if each not in _taken and _can_listen_on(each))
        _taken.add(port)
    try:
        yield port
    finally:
        _taken.remove(port)


def _can_listen_on(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def wait_until_it_accepts(
    service: Running, port: int, timeout: float, stop: Callable[[], str]
) -> str:
    """Gives why the client cannot start, if it cannot."""
    for _ in range(int(timeout / 0.02) + 1):
        with contextlib.suppress(OSError), socket.create_connection(("localhost", port), 1):
            return ""
        if service.ends_within(0.02):
            return "its service ended before it listened on $PORT"
        if reason := stop():
            return reason
    return f"its service did not listen on $PORT within {timeout:.3g} s"
