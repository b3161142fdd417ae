"""Ctrl-C and SIGTERM, put off until training has reached a state that can be saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from . import ranks

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # a launcher may pass on a signal that its process group got already


class Stopped(KeyboardInterrupt):
    """Raised by `poll`, on all ranks at the same place."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class _Watch:
    def __init__(self) -> None:
        self.number, self.since = 0, 0.0

    def __call__(self, number: int, _: Any) -> None:
        if not self.number:
            self.number, self.since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.since > _ECHO_SECONDS:
            raise KeyboardInterrupt


_thread = threading.local()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this, a signal takes effect at the next `poll`. A second Ctrl-C does at once."""
    _thread.watch = _Watch()
    handles = threading.current_thread() is threading.main_thread()
    wanted = [n for n in _SIGNALS if handles and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, _thread.watch) for number in wanted}
    try:
        yield
    finally:
        _thread.watch = None
        for number, handler in before.items():
            signal.signal(number, handler)


def poll(flag: bool = False) -> bool:
    """Raises `Stopped` if any rank has had a signal. Else gives whether any has `flag` set."""
    if (watch := getattr(_thread, "watch", None)) is None:
        return flag
    flag, *received = ranks.on_any(flag, *(watch.number == number for number in _SIGNALS))
    if any(received):
        raise Stopped(_SIGNALS[received.index(True)])
    return flag
