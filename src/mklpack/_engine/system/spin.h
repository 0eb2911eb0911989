// How threads wait for each other: they spin, then offer their core to others while they spin, then sleep.
#pragma once

#include <chrono>

// The longer limit covers the Python between two calls, and is short enough that busy neighbours lose little.
constexpr std::chrono::microseconds spin_alone{5}, spin_limit{200};

inline void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}
