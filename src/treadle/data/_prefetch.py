"""An ordered, threaded map whose threads end with it."""

import atexit
import collections
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def prefetch(
    work: Callable[[Task, threading.Event], Result], tasks: Iterator[Task], workers: int
) -> Generator[Result, None, None]:
    """Yields `work(task, closed)` for each task in order, working a few tasks ahead.

    An error is raised in its task's turn. Once `closed` is set nobody wants the result, so slow
    work should look at it and give up. `tasks` is only advanced in the consumer's thread.
    """
    closed = threading.Event()
    if workers == 0:
        yield from (work(task, closed) for task in tasks)
        return
    todo: queue.SimpleQueue[tuple[Task, queue.SimpleQueue[Any]] | None] = queue.SimpleQueue()
    pending: collections.deque[queue.SimpleQueue[Any]] = collections.deque()
    threads: list[threading.Thread] = []

    def serve() -> None:
        while (item := todo.get()) is not None and not closed.is_set():
            task, reply = item
            try:
                reply.put((work(task, closed), None))
            except BaseException as error:
                reply.put((None, error))

    def submit(count: int) -> None:
        for task in itertools.islice(tasks, count):
            pending.append(queue.SimpleQueue())
            todo.put((task, pending[-1]))

    def close() -> None:
        closed.set()
        for _ in threads:
            todo.put(None)
        # The garbage collector may close the generator from one of its own threads.
        if threading.current_thread() not in threads and not sys.is_finalizing():
            for thread in threads:
                thread.join()

    # Daemons, so that an iterator left open cannot block the exit; joined at exit, so that
    # none is inside a decoder while the interpreter is torn down.
    atexit.register(close)
    try:
        submit(workers + 2)
        for _ in range(min(workers, len(pending))):
            thread = threading.Thread(target=serve, name="treadle-loader", daemon=True)
            thread.start()
            threads.append(thread)
        while pending:
            result, error = pending.popleft().get()
            if error is not None:
                raise error
            submit(1)
            yield result
    finally:
        close()
        atexit.unregister(close)
