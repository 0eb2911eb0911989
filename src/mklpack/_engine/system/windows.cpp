// system.h, on Windows 10 and later.
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

#include <vector>

#include "_engine/system/system.h"

namespace {

constexpr int64_t millisecond = 1000000, second = 1000 * millisecond;
constexpr size_t stack_bytes = 8 << 20;  // as on Linux; the default is the program's, and often 1 MB

ptrdiff_t read_cache_bytes() {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(nullptr, &bytes);
    std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
    if (GetLogicalProcessorInformation(parts.data(), &bytes))
        for (const auto& part : parts)
            if (part.Relationship == RelationCache && part.Cache.Level == 2 && part.Cache.Size) return part.Cache.Size;
    return 512 * 1024;
}

const ptrdiff_t cache_bytes = read_cache_bytes();

struct OpenedThread {
    const HANDLE handle;

    explicit OpenedThread(SystemThread thread)
        : handle(OpenThread(THREAD_QUERY_INFORMATION | THREAD_SET_INFORMATION, FALSE, DWORD(thread))) {}
    OpenedThread(const OpenedThread&) = delete;
    ~OpenedThread() {
        if (handle) CloseHandle(handle);
    }
};

}  // namespace

// ---- The process ----

int mp_process_id() { return int(GetCurrentProcessId()); }

int mp_at_fork(void (*)(), void (*)(), void (*)()) { return 0; }  // nothing forks here

void mp_around_thread_end(void (*)(), void (*)()) {}

void mp_keep_loaded(const void* address) {
    HMODULE library;
    const DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    GetModuleHandleExW(flags, static_cast<LPCWSTR>(address), &library);
}

void* mp_openmp_function(const char* name) {
    const HMODULE runtime = GetModuleHandleW(L"libiomp5md.dll");
    return runtime ? reinterpret_cast<void*>(GetProcAddress(runtime, name)) : nullptr;
}

// ---- Memory. All pages are sparse, since large ones take a privilege that programs seldom have. ----

void* map_pages(size_t bytes, int) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void unmap_pages(void* pages, size_t) { VirtualFree(pages, 0, MEM_RELEASE); }

void mp_advise_huge_pages(void*, size_t) {}

void trim_heap() { _heapmin(); }

// ---- Threads ----

SystemThread mp_this_thread() { return GetCurrentThreadId(); }

// At exit Windows ends the threads wherever they are, which is safe: they hold no lock.
int start_thread(SystemThread* thread, void* (*run)(void*), void* argument) {
    mp_keep_loaded(&cache_bytes);
    DWORD id;
    const auto start = reinterpret_cast<LPTHREAD_START_ROUTINE>(reinterpret_cast<void*>(run));  // it never returns
    const HANDLE handle = CreateThread(nullptr, stack_bytes, start, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, &id);
    if (!handle) return 0;
    CloseHandle(handle);
    *thread = id;
    return 1;
}

// The shortest sleep may last 16 ms.
void mp_pause(int64_t nanoseconds) {
    for (const int64_t end = mp_now() + nanoseconds; mp_now() < end;) SwitchToThread();
}

void sleep_on(void* word, int64_t nanoseconds) {
    int one = 1;
    WaitOnAddress(word, &one, sizeof one, DWORD(nanoseconds / millisecond + 1));
}

void wake_sleeper(void* word) { WakeByAddressSingle(word); }

int64_t mp_now() {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * second + ticks.QuadPart % rate.QuadPart * second / rate.QuadPart;
}

int64_t roughly_now() { return int64_t(GetTickCount64()) * millisecond; }

// ---- Processors. They come in groups of at most 64, each a word of the mask, and an affinity lies in one group. ----

void mp_get_affinity(SystemThread thread, ProcessorMask* mask) {
    GROUP_AFFINITY affinity;
    if (GetThreadGroupAffinity(OpenedThread(thread).handle, &affinity)) mask->words[affinity.Group] = affinity.Mask;
}

// Only if it differs: until its affinity is first set, Windows 11 lets a thread run in any group.
void mp_set_affinity(SystemThread thread, const ProcessorMask* mask) {
    const OpenedThread opened(thread);
    GROUP_AFFINITY affinity;
    if (!GetThreadGroupAffinity(opened.handle, &affinity)) return;
    const uint64_t wanted = mask->words[affinity.Group];
    if (!wanted || wanted == affinity.Mask) return;
    affinity.Mask = wanted;
    SetThreadGroupAffinity(opened.handle, &affinity, nullptr);
}

int current_processor() { return -1; }

ptrdiff_t core_cache_bytes() { return cache_bytes; }
