/* Keeps the OpenMP runtime that MKL loads from changing the threads that call MKL. */
#ifndef MKLPACK_OPENMP_H
#define MKLPACK_OPENMP_H

#include <dlfcn.h>
#include <pthread.h>

#include "_engine/system/processors.h"

/* Under OMP_PROC_BIND or KMP_AFFINITY, the runtime ties a thread to one processor when it first meets it, even for
 * a region of one thread, and again in a forked child.
 * Runs `meet` once on each thread, and undoes that. */
template <class Meet>
void meet_openmp_unbound(Meet meet) {
    static thread_local bool met = false;
    if (met) return;
    met = true;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { met = false; });
    const Processors before = Processors::of_this_thread();
    meet();
    before.give_to(pthread_self());
}

/* Sets this thread's count in the runtime that MKL's first call put in the global scope, if any. Returns the last. */
inline int exchange_openmp_threads(int count) {
    static const auto get = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
    static const auto set = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
    if (!get || !set) return count;
    const int before = get();
    set(count);
    return before;
}

#endif
