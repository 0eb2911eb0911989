// Preloaded, this counts the calling thread's calls to the allocator and to locks, the GIL's among them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

static __thread __attribute__((tls_model("initial-exec"))) long allocations, locks;

// Each of these functions takes at most six integers or pointers, so one type can forward them all.
typedef intptr_t Word;
typedef Word Function(Word, Word, Word, Word, Word, Word);

#define COUNT(counter, name)                                       \
    Word name(Word a, Word b, Word c, Word d, Word e, Word f) {    \
        static Function* next;                                     \
        if (!next) next = (Function*)dlsym(RTLD_NEXT, #name);      \
        ++counter;                                                 \
        return next(a, b, c, d, e, f);                             \
    }

COUNT(allocations, malloc)
COUNT(allocations, calloc)
COUNT(allocations, realloc)
COUNT(allocations, free)
COUNT(allocations, posix_memalign)
COUNT(allocations, aligned_alloc)
COUNT(allocations, memalign)
COUNT(allocations, mmap)
COUNT(allocations, mmap64)
COUNT(allocations, munmap)
COUNT(locks, pthread_mutex_lock)
COUNT(locks, pthread_mutex_trylock)
COUNT(locks, pthread_rwlock_rdlock)
COUNT(locks, pthread_rwlock_wrlock)
COUNT(locks, pthread_spin_lock)
COUNT(locks, pthread_once)
COUNT(locks, pthread_create)
COUNT(locks, sem_wait)
COUNT(locks, sched_yield)

// Calls the function with six arguments. counts receives its allocations and its locks.
int count_calls(Function* function, const Word* arguments, long* counts) {
    allocations = locks = 0;
    const int status = (int)function(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
    counts[0] = allocations;
    counts[1] = locks;
    return status;
}
