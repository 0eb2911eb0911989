/* Keeps the OpenMP runtime that MKL loads from changing the threads that call MKL. */
#ifndef MKLPACK_OPENMP_H
#define MKLPACK_OPENMP_H

#include <atomic>

#include "_engine/system/processors.h"
#include "_engine/system/system.h"

/* No static here is initialised on first use: that takes a lock, which a forked child could inherit held. */
inline thread_local bool has_met_openmp = false;
inline const int openmp_fork_handler = mp_at_fork(nullptr, nullptr, [] { has_met_openmp = false; });

/* Under OMP_PROC_BIND or KMP_AFFINITY, the runtime ties a thread to one processor when it first meets it, even for
 * a region of one thread, and again in a forked child.
 * Runs `meet` once on each thread, and undoes that. */
template <class Meet>
void meet_openmp_unbound(Meet meet) {
    if (has_met_openmp) return;
    has_met_openmp = true;
    const Processors before = Processors::of_this_thread();
    meet();
    before.give_to(mp_this_thread());
}

/* Sets this thread's count in the runtime that MKL's first call loaded, if any. Returns the last. */
inline int exchange_openmp_threads(int count) {
    static std::atomic<void*> getter{nullptr}, setter{nullptr};
    static std::atomic<bool> looked{false};
    if (!looked) {
        getter = mp_openmp_function("omp_get_max_threads");
        setter = mp_openmp_function("omp_set_num_threads");
        looked = true;
    }
    const auto get = reinterpret_cast<int (*)()>(getter.load());
    const auto set = reinterpret_cast<void (*)(int)>(setter.load());
    if (!get || !set) return count;
    const int before = get();
    set(count);
    return before;
}

#endif
