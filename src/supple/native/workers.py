"""Threads for the parts of compiling that do not hold the GIL.

Python's own pool refuses work once the main thread has ended, but a server's other threads may go on compiling.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """At most `count` threads, for one `with` block. It ends after all jobs, or on an error after those that run."""

    def __init__(self, count: int) -> None:
        self._count, self._is_abandoned = count, False
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """If no thread can start, the job runs at once."""
        future: Future[T] = Future()
        if len(self._threads) < self._count:
            with contextlib.suppress(RuntimeError):
                (thread := threading.Thread(target=self._serve, name="supple-compile", daemon=True)).start()
                self._threads.append(thread)
        if self._threads:
            self._jobs.put(partial(self._run, future, function, args))
        else:
            self._run(future, function, args)
        return future

    def _run(self, future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
        if self._is_abandoned:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job  # and its arguments, which may be large

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_abandoned = kind is not None
        for _thread in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
