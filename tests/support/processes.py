"""Running a function in a process of its own, so that a kernel that hangs takes no other test with it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

PATIENCE_SECONDS = 200


def in_a_new_process(start_method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        try:
            return pool.submit(function, *arguments).result(PATIENCE_SECONDS)
        except TimeoutError:
            for child in multiprocessing.active_children():
                child.kill()
            raise
