import subprocess
import sys

COLLECT_AT_EACH_ALLOCATION = """
import gc, threading
from lab.plumbing import threads

for allocations in range(20):
    gc.collect()
    garbage = threading.local()  # freeing it takes the lock that listing the frames holds
    garbage.itself = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    threads.busy()
    gc.set_threshold(700)
print(gc.isenabled())
"""


def test_a_garbage_collection_does_not_deadlock_the_look_at_busy_threads():
    program = [sys.executable, "-c", COLLECT_AT_EACH_ALLOCATION]
    assert subprocess.check_output(program, text=True, timeout=20) == "True\n"
