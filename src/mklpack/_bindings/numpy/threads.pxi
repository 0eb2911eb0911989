# The process's thread count, and Ctrl-C.

cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"()
    int Py_AddPendingCall(int (*)(void*) noexcept, void*)
    unsigned long PyThread_get_thread_ident() nogil

cdef int thread_count = 1
cdef unsigned long main_thread = 0


def set_thread_count(int count):
    global thread_count
    thread_count = count


def get_thread_count():
    return thread_count


def allow_processor(int number):
    c.mp_team_allow_processor(number)


cdef int note_main_thread(void* _unused) noexcept:
    global main_thread
    main_thread = PyThread_get_thread_ident()
    return 0


def _after_fork():
    note_main_thread(NULL)


# Python makes a pending call on the thread that runs signal handlers. Under gevent, `threading` names a greenlet.
note_main_thread(NULL)
Py_AddPendingCall(note_main_thread, NULL)
system.at_fork(after_in_child=_after_fork)


cdef int run_signal_handlers() noexcept nogil:
    # Only the main thread runs handlers, so the others never wait for the GIL here.
    if PyThread_get_thread_ident() != main_thread:
        return 0
    with gil:
        return check_signals() != 0


cdef c.Threads own_threads(bint interruptible) noexcept nogil:
    cdef c.Threads threads = c.Threads(thread_count, NULL, NULL)
    if interruptible:
        threads.poll = run_signal_handlers
    return threads
