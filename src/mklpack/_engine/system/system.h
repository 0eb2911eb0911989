/* All that the C++ and the Cython ask of the operating system. meson compiles linux.cpp or windows.cpp to answer. */
#ifndef MKLPACK_SYSTEM_H
#define MKLPACK_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Names a thread while it lives. */
typedef uintptr_t SystemThread;

/* A bit for each of 8,192 processors, which is Linux's most. */
typedef struct {
    uint64_t words[128];
} ProcessorMask;

/* ---- For the doors too ---- */
#pragma GCC visibility push(default)

int mp_process_id(void);
/* Any of the three may be NULL. Returns a value only so that a static's initialiser can call it. */
int mp_at_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));
/* Where processes fork, these are called before and after other libraries clear up what they keep for this thread. */
void mp_around_thread_end(void (*before)(void), void (*after)(void));
/* The library that holds this address, and so the engine, stay until the process ends. */
void mp_keep_loaded(const void* address);
/* A function of the OpenMP runtime that MKL uses, or NULL. */
void* mp_openmp_function(const char* name);

/* In nanoseconds. It never jumps, which MinGW's steady_clock does whenever the time of day is set. */
int64_t mp_now(void);

SystemThread mp_this_thread(void);
/* Leaves the core to others for a fraction of a millisecond. */
void mp_pause(int64_t nanoseconds);
/* The first leaves the mask as it is if the system will not say. With an empty mask, the second changes nothing. */
void mp_get_affinity(SystemThread thread, ProcessorMask* mask);
void mp_set_affinity(SystemThread thread, const ProcessorMask* mask);

/* Asks for huge pages under somebody else's fresh memory, which then takes far fewer page faults. */
void mp_advise_huge_pages(void* data, size_t bytes);

#pragma GCC visibility pop

/* ---- For the engine alone ---- */

/* Zeros, or NULL. `bytes` is a multiple of 64 KiB. Sparse pages take memory only as each one is touched. */
void* map_pages(size_t bytes, int sparse);
void unmap_pages(void* pages, size_t bytes);
/* Has malloc give back what is free. */
void trim_heap(void);

/* Starts a thread that never ends and takes no signals. Returns 0 if it cannot. */
int start_thread(SystemThread* thread, void* (*run)(void*), void* argument);
/* Sleeps while the word is 1, for at most so long. It may return early. */
void sleep_on(void* word, int64_t nanoseconds);
void wake_sleeper(void* word);
/* The processor that this thread is on; or -1, if threads are best left where the system puts them. */
int current_processor(void);

/* In nanoseconds, right to a tick of the scheduler, and cheap enough to read at every time step. */
int64_t roughly_now(void);
/* A core's second-level cache. */
ptrdiff_t core_cache_bytes(void);
/* Only for Arm, where the processor itself cannot be asked. */
int has_arm_dot(void);

#ifdef __cplusplus
}
#endif
#endif
