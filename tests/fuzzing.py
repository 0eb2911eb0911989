"""Loads a fuzzed file under a memory cap, so that a size taken on trust fails a test and not the machine."""

import resource
from pathlib import Path


def load_or_refusal(load, source):
    """Return what `load` does, or the ValueError that it raises without having run out of memory."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = in_use + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        return load(source)
    except ValueError as error:
        cause = error
        while cause := cause.__cause__ or cause.__context__:
            assert not isinstance(cause, MemoryError), error
        return error
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
