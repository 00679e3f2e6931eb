"""Defers SIGINT (Ctrl-C) until a point where it is safe to raise `KeyboardInterrupt`.

An interrupt during a JAX training step loses the variables' buffers, and an interrupt inside
TensorFlow can abort the process.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class _DeferringHandler:
    """A SIGINT handler that records the first signal, and forwards the second to `handler`."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.original_handler = handler
        self.is_pending = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self.is_pending:
            self.forward_pending_signal()
        else:
            self.is_pending = True

    def forward_pending_signal(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.original_handler(signal.SIGINT, None)


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT until `raise_pending_interrupt` is called or the context exits.

    A second SIGINT is handled immediately. The context has no effect if it is nested, or entered
    outside the main thread.
    """
    original_handler = _get_sigint_handler()
    if not callable(original_handler) or isinstance(original_handler, _DeferringHandler):
        yield
        return
    deferring_handler = _DeferringHandler(original_handler)
    signal.signal(signal.SIGINT, deferring_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, original_handler)
        deferring_handler.forward_pending_signal()


def raise_pending_interrupt() -> None:
    """Forward a deferred SIGINT to the original handler, which raises `KeyboardInterrupt`."""
    handler = _get_sigint_handler()
    if isinstance(handler, _DeferringHandler):
        handler.forward_pending_signal()


def _get_sigint_handler() -> object:
    """Return the SIGINT handler, or `None` outside the main thread, which alone may set it."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main_thread else None
