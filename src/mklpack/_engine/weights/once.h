// Something that is made on first use, by one of the threads that want it.
#pragma once

#include <unistd.h>

#include <chrono>
#include <thread>

// Returns `made`, which make() supplies the first time; or NULL if that fails, and then a later call tries again.
//
// Callers who arrive together wait for one of them. `maker` names that one's process, so a child that is forked
// meanwhile does not wait for a thread that it lacks.
template <class T, class Make>
T* made_once(T*& made, int& maker, Make make) {
    if (T* known = __atomic_load_n(&made, __ATOMIC_ACQUIRE)) return known;
    const int process = getpid();
    while (__atomic_exchange_n(&maker, process, __ATOMIC_ACQUIRE) == process)
        std::this_thread::sleep_for(std::chrono::microseconds(50));
    T* result = __atomic_load_n(&made, __ATOMIC_ACQUIRE);
    if (!result) __atomic_store_n(&made, result = make(), __ATOMIC_RELEASE);
    __atomic_store_n(&maker, 0, __ATOMIC_RELEASE);
    return result;
}
