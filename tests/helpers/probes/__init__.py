"""What the tests ask of the operating system. `linux.py` says what each name is for."""

import contextlib
import os
import shlex
import sys
import time

if sys.platform == "win32":
    from .windows import *  # noqa: F403
    from .windows import ticking
else:
    from .linux import *  # noqa: F403
    from .linux import ticking

CC, CXX = shlex.split(os.environ.get("CC", "cc")), shlex.split(os.environ.get("CXX", "c++"))


@contextlib.contextmanager
def signal_when(is_time, action):
    """Signals come all the time. `action` runs once, in the handler of the first for which `is_time()`."""
    is_done = False

    def handler(number, frame):
        nonlocal is_done
        if not is_done and is_time():
            is_done = True
            action()

    try:
        with ticking(handler):
            yield
    finally:
        is_done = True


def signal_after_working(seconds, action):
    """By the processor's time, so a call that the block begins with has begun, however busy the machine."""
    start = time.process_time()
    return signal_when(lambda: time.process_time() > start + seconds, action)


def ctrl_c():
    raise KeyboardInterrupt
