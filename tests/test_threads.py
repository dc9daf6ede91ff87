import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.plumbing import threads
from tests.kit import ROOT, until

COLLECT_AT_EACH_ALLOCATION = """
import gc, threading
from lab.plumbing import threads

for allocations in range(20):
    gc.collect()
    garbage = threading.local()  # freeing it takes the lock that listing the frames holds
    garbage.itself = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    threads.%s
    gc.set_threshold(700)
print(gc.isenabled())
"""


@pytest.mark.parametrize("look", ["busy()", "is_any_at_work(())"])
def test_a_garbage_collection_does_not_deadlock_the_look_at_busy_threads(look):
    program = [sys.executable, "-c", COLLECT_AT_EACH_ALLOCATION % look]
    assert subprocess.check_output(program, text=True, timeout=20) == "True\n"


def test_frames_are_listed_only_where_the_collector_is_paused():
    users = [
        path.name for path in ROOT.glob("lab/**/*.py") if "_current_frames" in path.read_text()
    ]
    assert users == ["threads.py"]


def test_a_pools_thread_is_busy_inside_a_built_in_function_and_not_between_jobs():
    gate = threading.Lock()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        until(lambda: worker not in threads.busy())
        with gate:
            until(pool.submit(gate.acquire).running)
            assert worker in threads.busy()
