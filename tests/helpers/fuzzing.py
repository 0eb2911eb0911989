"""What the tests that damage files share."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from probes import room_for


def fuzz(attempt, examples):
    """Counts what `attempt(draw)` returns, so that a test can fail a loader that refuses everything."""
    outcomes = Counter()

    @settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    @given(st.data())
    def run(data):
        outcomes[attempt(data.draw)] += 1

    run()
    return outcomes


def load_or_refusal(load, source):
    """Return what `load` does, or the ValueError that it raises without having run out of memory.

    Memory is capped, so that a size taken on trust fails a test and not the machine.
    """
    try:
        with room_for(2048):
            return load(source)
    except ValueError as error:
        cause = error
        while cause := cause.__cause__ or cause.__context__:
            assert not isinstance(cause, MemoryError), error
        return error
