// How threads wait for each other: they spin, then offer their core to others while they spin, then sleep.
#pragma once

#include <chrono>
#include <cstdint>

// The longer limit covers the Python between two calls, and is short enough that busy neighbours lose little.
constexpr std::chrono::microseconds spin_alone{5}, spin_limit{200};

inline int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

inline void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}
