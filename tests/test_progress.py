import asyncio
import threading
import time

import pytest

from babylon_rl.progress import in_thread, track


async def test_work_in_a_thread_ends_when_its_caller_times_out():
    ended, done = threading.Event(), []

    def work():
        try:
            for item in track("", range(1000)):
                done.append(item)
                time.sleep(0.01)
        finally:
            ended.set()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(in_thread(work), 0.05)
    assert ended.wait(30)
    assert len(done) < 1000
