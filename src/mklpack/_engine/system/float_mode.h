// The calling thread's floating-point control register.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
constexpr uint64_t flush_subnormals = 0x8040;  // FTZ and DAZ
inline uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t flush_subnormals = 1 << 24;  // FZ
inline uint64_t float_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "mklpack supports x86-64 and 64-bit Arm"
#endif
