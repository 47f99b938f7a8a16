"""The order in which the read-write lock admits readers and the writer."""

import threading

from lexome_server.concurrency.read_write_lock import ReadWriteLock
from processes import wait_until


def test_fast_reader_is_admitted_while_the_writer_waits_for_a_slow_one():
    lock = ReadWriteLock()
    order = []

    def record_write():
        with lock.write_lock():
            order.append("write")

    writer = threading.Thread(target=record_write)
    with lock.read_lock(is_slow=True):
        writer.start()
        wait_until(lock.get_writer_delay)
        with lock.read_lock():
            order.append("read")
    writer.join()
    assert order == ["read", "write"]
