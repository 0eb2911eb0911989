#include "_engine/system/crew.h"

#include <algorithm>
#include <thread>

#include "_engine/system/spin.h"
#include "_engine/system/system.h"

namespace {

// A member that is there claims its part within this many spins of the last meeting.
constexpr int patience = 128;

}  // namespace

bool Crew::claim(int part) {
    int64_t last = phase_ - 1;
    std::atomic<int64_t>& claimed = parts_[part].claimed;
    return claimed.load(std::memory_order_relaxed) == last && claimed.compare_exchange_strong(last, phase_);
}

int Crew::begin() {
    if (++phase_ <= over_ || stopped_) return -1;
    awaited_ = 0;
    return claim(member_) ? member_ : wait();
}

int Crew::finish(int part) {
    parts_[part].finished.store(phase_, std::memory_order_release);
    ++awaited_;
    return wait();
}

int Crew::wait() {
    // A member that has done nothing in this phase may be far behind, and learns here by how much.
    int64_t over = awaited_ ? phase_ : INT64_MAX;
    for (; awaited_ < size_; ++awaited_) {
        const int part = member_ + awaited_ - (member_ + awaited_ < size_ ? 0 : size_);
        int64_t finished, start = 0;
        for (int spins = 0; (finished = parts_[part].finished.load(std::memory_order_acquire)) < phase_; ++spins) {
            if (spins == patience || (spins == 0 && short_handed_))
                if ((short_handed_ = claim(part))) return part;
            relax();
            if (spins <= patience || spins % 32) continue;
            spins = patience;
            if (!start) start = mp_now();
            const std::chrono::nanoseconds waited(mp_now() - start);
            if (waited > spin_alone && stopped()) return -1;
            if (waited > spin_limit) mp_pause(std::min<std::chrono::nanoseconds>(waited / 8, spin_limit).count());
            else if (waited > spin_alone) std::this_thread::yield();
        }
        over = std::min(over, finished);
    }
    over_ = over;
    return -1;
}
