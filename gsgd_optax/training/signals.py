"""Handling of SIGINT and SIGTERM at points where the run's state is consistent."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# After SIGTERM, a read of the data may take this long before it is abandoned.
READ_TIMEOUT_SECONDS = 0.5


class ReadTimeout(BaseException):
    """Ends a blocked read. It is no `Exception`, which the user's iterator might catch."""


class SignalHandler:
    """Lets SIGINT be deferred. SIGTERM only sets `is_terminating`, until the run has ended."""

    def __init__(self, handles_sigterm: bool) -> None:
        self.is_terminating = self._is_reading = False
        self._timer: threading.Timer | None = None
        self._handles_sigterm = handles_sigterm
        self._is_deferring = self._has_deferred_interrupt = False
        self._previous_handlers: dict[int, Any] = {}
        self._process_id = os.getpid()

    @contextlib.contextmanager
    def install_handlers(self) -> Iterator[None]:
        """A SIGTERM within the block is delivered to the previous handler after it."""
        if threading.current_thread() is threading.main_thread():
            handlers = self._previous_handlers
            if callable(signal.getsignal(signal.SIGINT)):
                handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle_signal)
            is_replaceable = signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN)
            if self._handles_sigterm and is_replaceable:
                handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle_signal)
        try:
            yield
        finally:
            self._restore_handlers()
            if self.is_terminating:
                signal.raise_signal(signal.SIGTERM)

    def call_with_timeout(self, read: Callable[[], Any]) -> Any:
        """Return `read()`. After SIGTERM, raise `ReadTimeout` instead of starting or blocking."""
        self._is_reading = True
        try:
            if self.is_terminating:
                raise ReadTimeout
            return read()
        finally:
            self._is_reading = False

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

    def _restore_handlers(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._handle_signal:
                signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process_id:  # A forked data worker inherited this handler.
            self._restore_handlers()
            signal.raise_signal(number)
        elif number == signal.SIGTERM and not self.is_terminating:
            self.is_terminating = True
            # A second signal to the main thread interrupts the system call that it is blocked in.
            arguments = threading.get_ident(), number
            self._timer = threading.Timer(READ_TIMEOUT_SECONDS, signal.pthread_kill, arguments)
            self._timer.start()
        elif number == signal.SIGTERM:
            if self._is_reading:
                raise ReadTimeout
        elif self._is_deferring and not self._has_deferred_interrupt:
            self._has_deferred_interrupt = True
        else:
            self._has_deferred_interrupt = False
            self._previous_handlers[number](number, frame)
