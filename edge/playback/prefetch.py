"""An ordered `map` that computes ahead of its consumer on worker threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order.

    `items` is read on the consumer's thread, at most `worker_count` items ahead of the result that
    was last yielded. The first result is yielded before any further item is read, which minimizes
    its latency. Closing the iterator cancels the calls that have not started.
    """
    executor, pending = ThreadPoolExecutor(worker_count), deque[Future[Result]]()
    try:
        for index, item in enumerate(items):
            pending.append(executor.submit(function, item))
            if index == 0 or len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close the iterator on a worker, which cannot wait for itself.
        executor.shutdown(wait=False, cancel_futures=True)
