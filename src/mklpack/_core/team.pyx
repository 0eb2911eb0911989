"""The process's thread count, and its one pool of threads; team.h explains the pool."""

import os
import threading


cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"()
    unsigned long PyThread_get_thread_ident() nogil

cdef extern from "_runtime/team.h" nogil:
    ctypedef int (*Poll)() noexcept
    void mp_team_begin(Team*, int, bint, Poll)
    void mp_team_run(Team*, Task, void*, Size)
    Team mp_team_member(Team*, int)
    bint mp_team_stopped(Team*)
    void mp_team_end(Team*)

# About 25 microseconds on one core: several times what it costs to wake a worker.
cdef double WORK_PER_THREAD = 1e6

cdef int thread_count = 1
cdef unsigned long main_thread = 0


def set_count(int count):
    global thread_count
    thread_count = count


def get_count():
    return thread_count


def _find_main_thread():
    global main_thread
    main_thread = threading.main_thread().ident


_find_main_thread()
os.register_at_fork(after_in_child=_find_main_thread)


cdef int run_signal_handlers() noexcept nogil:
    # Only the main thread runs handlers, so the others never wait for the GIL here.
    if PyThread_get_thread_ident() != main_thread:
        return 0
    with gil:
        return check_signals() != 0


cdef void team_begin(Team* team, double work, int flags) noexcept nogil:
    cdef Poll poll = NULL
    if flags & INTERRUPTIBLE:
        poll = run_signal_handlers
    mp_team_begin(team, <int>min(<double>thread_count, work / WORK_PER_THREAD), flags & FLUSH_SUBNORMALS, poll)


cdef void team_run(Team* team, Task task, void* context, Size count) noexcept nogil:
    mp_team_run(team, task, context, count)


cdef Team team_member(Team* parent, int thread) noexcept nogil:
    return mp_team_member(parent, thread)


cdef bint team_stopped(Team* team) noexcept nogil:
    return mp_team_stopped(team)


cdef void team_end(Team* team) noexcept nogil:
    mp_team_end(team)
