// system.h, on Linux.
#include <dlfcn.h>
#include <linux/futex.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "_engine/system/system.h"

namespace {

constexpr size_t huge_page = 2 << 20;
constexpr int64_t second = 1000000000;

timespec duration(int64_t nanoseconds) { return {nanoseconds / second, nanoseconds % second}; }

ptrdiff_t read_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
    long kilobytes = 0;  // on Arm only the kernel knows, and in a virtual machine perhaps nobody
    if (FILE* file = fopen("/sys/devices/system/cpu/cpu0/cache/index2/size", "re")) {
        if (fscanf(file, "%ldK", &kilobytes) != 1) kilobytes = 0;
        fclose(file);
    }
    return (kilobytes > 0 ? kilobytes : 512) * 1024;
}

const ptrdiff_t cache_bytes = read_cache_bytes();

// Libraries clear up after a thread in the destructors of pthread keys. A thread_local is destroyed before any key's
// value, and a key that is set again is destroyed after all the others.
pthread_key_t make_ending_key();
const pthread_key_t ending_key = make_ending_key();
thread_local void (*after_ending)() = nullptr;

pthread_key_t make_ending_key() {
    pthread_key_t key{};
    pthread_key_create(&key, [](void* value) {
        if (value == &ending_key) pthread_setspecific(ending_key, &after_ending);
        else after_ending();
    });
    return key;
}

struct ThreadEnding {
    void (*before)();

    ~ThreadEnding() {
        if (pthread_setspecific(ending_key, &ending_key) == 0) before();
    }
};

}  // namespace

// ---- The process ----

int mp_process_id() { return getpid(); }

int mp_at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
    return pthread_atfork(before, in_parent, in_child);
}

void mp_around_thread_end(void (*before)(), void (*after)()) {
    thread_local const ThreadEnding ending{before};
    after_ending = after;
}

void mp_keep_loaded(const void* address) {
    Dl_info library;
    if (dladdr(address, &library)) dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

// MKL's first call puts its runtime in the global scope.
void* mp_openmp_function(const char* name) { return dlsym(RTLD_DEFAULT, name); }

// ---- Memory ----

void* map_pages(size_t bytes, int sparse) {
    const bool huge = !sparse && bytes >= huge_page;
    const size_t slack = huge ? huge_page : 0;
    void* mapping = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    char* start = static_cast<char*>(mapping);
    if (huge) {
        const size_t lead = -reinterpret_cast<uintptr_t>(start) % huge_page;
        if (lead) munmap(start, lead);
        start += lead;
        munmap(start + bytes, slack - lead);
    }
    if (huge || sparse) madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return start;
}

void unmap_pages(void* pages, size_t bytes) { munmap(pages, bytes); }

void mp_advise_huge_pages(void* data, size_t bytes) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(data);
    const uintptr_t first = (start + huge_page - 1) & -huge_page, end = (start + bytes) & -huge_page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

void trim_heap() {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

// ---- Threads ----

SystemThread mp_this_thread() { return SystemThread(pthread_self()); }

int start_thread(SystemThread* thread, void* (*run)(void*), void* argument) {
    sigset_t all, before;  // signals belong to the program's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t id;
    const bool started = pthread_create(&id, nullptr, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (!started) return 0;
    pthread_detach(id);
    *thread = SystemThread(id);
    return 1;
}

void mp_pause(int64_t nanoseconds) {
    const timespec time = duration(nanoseconds);
    nanosleep(&time, nullptr);
}

void sleep_on(void* word, int64_t nanoseconds) {
    const timespec time = duration(nanoseconds);
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, 1, &time);
}

void wake_sleeper(void* word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1); }

int64_t mp_now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * second + time.tv_nsec;
}

int64_t roughly_now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec * second + time.tv_nsec;
}

// ---- Processors ----

void mp_get_affinity(SystemThread thread, ProcessorMask* mask) {
    pthread_getaffinity_np(pthread_t(thread), sizeof *mask, reinterpret_cast<cpu_set_t*>(mask));
}

void mp_set_affinity(SystemThread thread, const ProcessorMask* mask) {
    pthread_setaffinity_np(pthread_t(thread), sizeof *mask, reinterpret_cast<const cpu_set_t*>(mask));
}

int current_processor() { return sched_getcpu(); }

ptrdiff_t core_cache_bytes() { return cache_bytes; }

#ifdef __aarch64__
int has_arm_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif
