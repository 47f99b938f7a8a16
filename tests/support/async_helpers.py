"""Running tests of the asyncio client, and async sources for them."""

import asyncio
import functools
import re
import threading

from processes import wait_until

TEST_TIMEOUT_SECONDS = 120
# The threads of the asyncio client, of the synchronous client, and of gRPC.
CALL_THREAD_PATTERN = re.compile("lexome-aio|lexome-upload|consume_request_iterator|channel_spin")

_preexisting_threads = set()


def run_in_event_loop(test):
    """Decorate an async test, so that it runs in a new event loop and fails if it leaks a task or a thread."""

    async def run_and_check_tasks(**fixtures):
        async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
            await test(**fixtures)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    @functools.wraps(test)
    def run_test(**fixtures):
        _preexisting_threads.update(threading.enumerate())
        asyncio.run(run_and_check_tasks(**fixtures))
        wait_for_call_threads()

    return run_test


def wait_for_call_threads():
    """Wait until every thread that a client call has started during this test has exited."""

    def find_call_threads():
        return {thread for thread in threading.enumerate() if CALL_THREAD_PATTERN.search(thread.name)}

    wait_until(lambda: find_call_threads() <= _preexisting_threads)


async def iter_async(items):
    for item in items:
        yield item


async def iter_async_then_block(items):
    for item in items:
        yield item
    await asyncio.Event().wait()
