from .kernels cimport Size


cdef extern from "_runtime/team.h" nogil:
    ctypedef struct Team:
        int size
        bint stopped

    ctypedef void (*Task)(void* context, Size index, int thread) noexcept nogil

    enum:
        TEAM_MOST_TASKS


cdef enum:
    FLUSH_SUBNORMALS = 1
    INTERRUPTIBLE = 2  # Python's signal handlers run during the call; see raise_if_stopped

# `work` is the call's cost in multiply-adds, or their equivalent in time; little work gets one thread.
cdef void team_begin(Team* team, double work, int flags) noexcept nogil
cdef void team_run(Team* team, Task task, void* context, Size count) noexcept nogil
cdef Team team_member(Team* parent, int thread) noexcept nogil
cdef bint team_stopped(Team* team) noexcept nogil
cdef void team_end(Team* team) noexcept nogil


cdef inline int raise_if_stopped(const Team* team) except -1:
    """Passes on the exception that a signal handler left."""
    return -1 if team.stopped else 0
