#include "_engine/kernels/gemm/mkl_threads.h"

#include <mkl_cblas.h>
#include <mkl_service.h>

#include <atomic>
#include <cstdlib>

#include "_engine/system/openmp.h"
#include "_engine/system/system.h"

namespace {

// The least call that enters an OpenMP region, on any processor. The buffer is megabytes that go untouched.
void pack_one_number() {
    const int before = mkl_set_num_threads_local(1);
    const float one = 1;
    if (float* packed = static_cast<float*>(std::malloc(cblas_sgemm_pack_get_size_64(CblasBMatrix, 1, 1, 1)))) {
        cblas_sgemm_pack_64(CblasRowMajor, CblasBMatrix, CblasNoTrans, 1, 1, 1, 1, &one, 1, packed);
        std::free(packed);
    }
    exchange_openmp_threads(exchange_openmp_threads(1));
    mkl_set_num_threads_local(before);
}

// The calls of MKL that are under way. Threads count theirs in different cache lines.
constexpr unsigned call_counts = 64;
struct alignas(64) CallCount {
    std::atomic<int> calls{0};
};
CallCount in_mkl[call_counts];
std::atomic<unsigned> threads_seen{0};
std::atomic<int> forks_waiting{0};

struct ThisThread {
    CallCount* count;
    int depth;
};
thread_local ThisThread this_thread{};

void pause_briefly() { mp_pause(50'000); }

// Not for ever: a call that loads a library may need a lock that this fork holds.
void before_fork() {
    const int64_t deadline = mp_now() + 5'000'000'000;  // 5 s
    ++forks_waiting;
    for (const CallCount& count : in_mkl)
        while (count.calls > 0 && mp_now() < deadline) pause_briefly();
}

void in_forked_child() {
    for (CallCount& count : in_mkl) count.calls = 0;
    forks_waiting = 0;
}

[[maybe_unused]] const int fork_handlers = mp_at_fork(before_fork, [] { --forks_waiting; }, in_forked_child);

void enter_mkl(CallCount& count) {
    for (++count.calls; forks_waiting > 0; ++count.calls) {
        --count.calls;
        while (forks_waiting > 0) pause_briefly();
    }
}

}  // namespace

ForkBarrier::ForkBarrier() {
    ThisThread& own = this_thread;
    if (own.depth++ > 0) return;
    if (!own.count) {
        own.count = &in_mkl[threads_seen++ % call_counts];
        // MKL frees an ending thread's buffers under a lock, so that counts as a call too.
        mp_around_thread_end([] { enter_mkl(*this_thread.count); }, [] { --this_thread.count->calls; });
    }
    enter_mkl(*own.count);
}

ForkBarrier::~ForkBarrier() {
    ThisThread& own = this_thread;
    if (--own.depth == 0) --own.count->calls;
}

OneThread::OneThread() : before_((meet_openmp_unbound(pack_one_number), mkl_set_num_threads_local(1))) {}
OneThread::~OneThread() { mkl_set_num_threads_local(before_); }

OneOpenMpThread::OneOpenMpThread() : before_(exchange_openmp_threads(1)) {}
OneOpenMpThread::~OneOpenMpThread() { exchange_openmp_threads(before_); }
