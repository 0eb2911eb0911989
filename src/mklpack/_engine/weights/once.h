// A lock that a forked child does not inherit, and things that are made under it on first use.
#pragma once

#include "_engine/system/system.h"

constexpr int64_t lock_patience = 50'000;  // nanoseconds between two tries

// `holder` names the process that has the lock, or is 0. So a child never waits for a thread that it lacks.
class ProcessLock {
public:
    explicit ProcessLock(int& holder) : holder_(holder) {
        while (__atomic_exchange_n(&holder, process, __ATOMIC_ACQUIRE) == process) mp_pause(lock_patience);
    }
    ProcessLock(const ProcessLock&) = delete;
    ~ProcessLock() { __atomic_store_n(&holder_, 0, __ATOMIC_RELEASE); }

    const int process = mp_process_id();

private:
    int& holder_;
};

// Returns `made`, which make() supplies the first time; or NULL if that fails, and then a later call tries again.
// Callers who arrive together wait for one of them. `maker` is the lock.
template <class T, class Make>
T* made_once(T*& made, int& maker, Make make) {
    if (T* known = __atomic_load_n(&made, __ATOMIC_ACQUIRE)) return known;
    const ProcessLock lock(maker);
    T* result = __atomic_load_n(&made, __ATOMIC_ACQUIRE);
    if (!result) __atomic_store_n(&made, result = make(), __ATOMIC_RELEASE);
    return result;
}
