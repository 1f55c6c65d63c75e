"""Handling of SIGINT and SIGTERM at points where the run's state is consistent."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

# After SIGTERM, a read of the data may take this long before it is abandoned.
READ_TIMEOUT_SECONDS = 0.5


class ReadTimeout(BaseException):
    """Ends a blocked read. It is no `Exception`, which the user's iterator might catch."""


class SignalHandler:
    """A context in which SIGINT can be deferred, and SIGTERM only sets `is_terminating`.

    Attributes:
        is_reading: Set this while the main thread may be interrupted by `ReadTimeout`.
    """

    def __init__(self, handles_sigterm: bool) -> None:
        self.is_terminating = self.is_reading = False
        self._timer: threading.Timer | None = None
        self._handles_sigterm = handles_sigterm
        self._is_deferring = self._has_deferred_interrupt = False
        self._previous_handlers: dict[int, Any] = {}
        self._process_id = os.getpid()

    def __enter__(self) -> "SignalHandler":
        if threading.current_thread() is threading.main_thread():
            if callable(signal.getsignal(signal.SIGINT)):
                self._install_handler(signal.SIGINT)
            is_replaceable = signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN)
            if self._handles_sigterm and is_replaceable:
                self._install_handler(signal.SIGTERM)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._handle_signal:
                signal.signal(number, handler)

    @contextlib.contextmanager
    def defer_interrupt(self) -> Iterator[None]:
        """Deliver a first SIGINT after the block. A second one is delivered at once."""
        was_deferring, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = was_deferring
        if self._has_deferred_interrupt and not was_deferring:
            self._has_deferred_interrupt = False
            signal.raise_signal(signal.SIGINT)

    def _install_handler(self, number: int) -> None:
        self._previous_handlers[number] = signal.signal(number, self._handle_signal)

    def _handle_signal(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process_id:  # A forked data worker inherited this handler.
            self.__exit__()
            signal.raise_signal(number)
        elif number == signal.SIGTERM and not self.is_terminating:
            self.is_terminating = True
            # A second signal to the main thread interrupts the system call that it is blocked in.
            arguments = threading.get_ident(), number
            self._timer = threading.Timer(READ_TIMEOUT_SECONDS, signal.pthread_kill, arguments)
            self._timer.start()
        elif number == signal.SIGTERM:
            if self.is_reading:
                raise ReadTimeout
        elif self._is_deferring and not self._has_deferred_interrupt:
            self._has_deferred_interrupt = True
        else:
            self._has_deferred_interrupt = False
            self._previous_handlers[number](number, frame)
