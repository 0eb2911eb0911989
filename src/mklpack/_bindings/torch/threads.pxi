# PyTorch's own threads, on loan. A pool of ours would compete with them: they spin between PyTorch's operators.

ctypedef void (*Work)(void*, size_t) noexcept nogil
ctypedef void (*Parallel)(void (*body)(void*) noexcept nogil, void*, unsigned count, unsigned flags) noexcept nogil
ctypedef void (*Microtask)(int*, int*, void*) noexcept nogil
ctypedef void (*ForkCall)(void* location, int arguments, Microtask, ...) noexcept nogil
ctypedef int (*ThreadNumber)() noexcept nogil
ctypedef int (*Pause)(int kind) noexcept nogil

cdef struct Loan:
    Work work
    void* argument
    int count

cdef struct Location:  # of a parallel region in its source, which Intel's runtime asks for
    int32_t numbers[4]
    const char* text

cdef enum:
    OMP_PAUSE_SOFT = 1
    KMP_IDENT_KMPC = 2

# A region starts by GNU's entry, or by Intel's where a runtime has only that.
cdef Parallel omp_parallel
cdef ForkCall omp_fork_call
cdef Location omp_location = Location([0, KMP_IDENT_KMPC, 0, 0], b";mklpack;lend;0;0;;")
cdef ThreadNumber omp_thread_number
cdef Pause omp_pause
cdef bint can_borrow = False
cdef bint can_pause = False  # whether libgomp's threads, if it counts on any, are in this process
cdef bint paused = False
cdef c.Lender lender
cdef object pytorchs_count = torch.get_num_threads


cdef void enter(void* context) noexcept nogil:
    cdef Loan* loan = <Loan*>context
    cdef int number = omp_thread_number()
    if number < loan.count:
        loan.work(loan.argument, number)


cdef void enter_microtask(int* _thread, int* _number, void* context) noexcept nogil:
    enter(context)


cdef void lend(void* context, int count, Work work, void* argument) noexcept nogil:
    cdef Loan loan = Loan(work, argument, count)
    # Always the whole team: for a smaller one, libgomp would end the other threads, and start them again later.
    if omp_parallel:
        omp_parallel(enter, &loan, 0, 0)
    else:
        omp_fork_call(&omp_location, 1, enter_microtask, &loan)


cdef c.Threads threads_for_call(bint interruptible) except *:
    """PyTorch's count, unless ours has been set; and its threads, if it has that many."""
    cdef c.Threads threads = own_threads(interruptible)
    cdef int available = pytorchs_count()
    if not our_count.was_set:
        threads.count = available
    if can_borrow and threads.count <= available:
        threads.lender = &lender
    return threads


def _before_fork():
    # A child's tensor operations would wait for ever for libgomp's threads, which we may be the ones to have started.
    global paused
    paused = can_pause and omp_pause(OMP_PAUSE_SOFT) == 0


def _in_parent():
    global paused
    paused = False


def _in_child():
    global can_borrow, can_pause, paused
    can_borrow, can_pause, paused = False, paused, False


def find_threads(library):
    """Looks for OpenMP as the loader did for this library of PyTorch's, so as to get the one that it uses."""
    global omp_parallel, omp_fork_call, omp_thread_number, omp_pause, can_borrow, can_pause
    cdef size_t parallel, fork_call, thread_number, pause
    parallel, fork_call, thread_number, pause = system.openmp_functions(
        library, "GOMP_parallel", "__kmpc_fork_call", "omp_get_thread_num", "omp_pause_resource_all")
    omp_parallel = <Parallel>parallel
    omp_fork_call = <ForkCall>fork_call
    omp_thread_number = <ThreadNumber>thread_number
    omp_pause = <Pause>pause
    lender.run = lend
    can_borrow = (parallel != 0 or fork_call != 0) and thread_number != 0 and not system.is_forked()
    can_pause = can_borrow and pause != 0
    system.at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
