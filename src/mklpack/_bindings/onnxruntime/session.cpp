#include "_bindings/onnxruntime/session.h"

#include <thread>

#include "_bindings/onnxruntime/checksum.h"
#include "_bindings/onnxruntime/host.h"
#include "_bindings/onnxruntime/registry.h"
#include "_engine/system/processors.h"

namespace operators {
namespace {

// Never destroyed: a daemon thread may be making a session at exit.
auto& live_sessions = *new Registry<const OrtLogger*, Session>;

// Counts the threads of a pool. Each takes one task, and holds it until all are taken or no other thread has come for
// a while. A busy machine gives too low a count, which costs speed and changes no result.
class RollCall {
public:
    static int take(OrtKernelContext* context, int most) {
        RollCall roll(most);
        const auto task = [](void* roll, size_t) { static_cast<RollCall*>(roll)->answer(); };
        check(api.KernelContext_ParallelFor(context, task, size_t(most), 0, &roll));
        return roll.present_;
    }

private:
    static constexpr int64_t patience_nanoseconds = 400'000;  // a few times what waking a thread takes

    explicit RollCall(int most) : most_(most) {}

    void answer() {
        if (closed_) return;
        const int place = ++present_;
        const int64_t deadline = mp_now() + patience_nanoseconds;
        while (!closed_) {
            const bool is_last = present_ == place;
            if (is_last && (place == most_ || mp_now() > deadline)) closed_ = true;
            else std::this_thread::yield();
        }
    }

    const int most_;
    std::atomic<int> present_{0};
    std::atomic<bool> closed_{false};
};

}  // namespace

std::shared_ptr<Session> Session::of(const OrtKernelInfo* info) {
    const OrtLogger* logger;  // the one thing of its session's that a node is shown
    check(api.KernelInfo_GetLogger(info, &logger));
    return live_sessions.find_or_make(logger, [] { return std::make_unique<Session>(int(current_host().threads)); });
}

Session::Session(int threads)
    : most_threads_(std::clamp(threads ? threads : Processors::of_this_thread().count(), 1, int(TEAM_MOST_THREADS))),
      threads_(threads ? most_threads_ : 1) {}

int Session::threads(OrtKernelContext* context) {
    constexpr uint32_t last_roll_call = 1 << 20;
    const int known = threads_.load(std::memory_order_relaxed);
    if (known == most_threads_ || calls_.load(std::memory_order_relaxed) >= last_roll_call) return known;
    const uint32_t call = ++calls_;
    if (call & (call - 1)) return known;  // they are counted again, ever more rarely: at each power of two
    return threads_ = std::max(known, RollCall::take(context, most_threads_));
}

uint64_t Session::checksum_of(const Tensor& constant) {
    const std::pair memory(constant.data, constant.size_in_bytes());
    std::unique_lock<std::mutex> lock(library_mutex());
    if (const auto found = checksums_.find(memory); found != checksums_.end()) return found->second;
    lock.unlock();
    const uint64_t sum = mklpack_checksum(constant.data, size_t(memory.second));
    lock.lock();
    constants_[sum] = constant;
    return checksums_[memory] = sum;
}

Tensor Session::constant_with(uint64_t checksum) const {
    const std::lock_guard<std::mutex> lock(library_mutex());
    const auto found = constants_.find(checksum);
    return found == constants_.end() ? Tensor{} : found->second;
}

}  // namespace operators
