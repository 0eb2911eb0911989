// Packed weights, made at a node's first call and freed with the last node that has them.
//
// ONNX Runtime shows a new kernel only the constants of its own graph, not those around it. A call sees all.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "_bindings/onnxruntime/node.h"

namespace operators {

// Nodes with the same "weights" attribute share one Packed, as the steps of an unrolled cell should. The attribute
// may lie, so a Packed knows its own sizes, and every call is checked against those.
template <class Packed>
class SharedWeights {
public:
    explicit SharedWeights(const Attributes& attributes) {
        const std::string key = attributes.string("weights");
        const std::lock_guard<std::mutex> lock(registry().mutex);
        Entry& entry = *registry().slots.try_emplace(key).first;
        ++entry.second.users;
        entry_ = &entry;
    }

    SharedWeights(const SharedWeights&) = delete;

    ~SharedWeights() {
        const std::lock_guard<std::mutex> lock(registry().mutex);
        if (--entry_->second.users == 0) registry().slots.erase(registry().slots.find(entry_->first));
    }

    // `pack` returns a unique_ptr. If it throws, the next call tries again.
    template <class Pack>
    const Packed& get(Pack pack) const {
        Slot& slot = entry_->second;
        if (!slot.ready.load(std::memory_order_acquire)) {
            const std::lock_guard<std::mutex> lock(slot.mutex);
            if (!slot.packed) slot.packed = pack();
            slot.ready.store(true, std::memory_order_release);
        }
        return *slot.packed;
    }

private:
    struct Slot {
        Size users = 0;
        std::mutex mutex;
        std::atomic<bool> ready{false};
        std::unique_ptr<Packed> packed;
    };
    using Entry = std::pair<const std::string, Slot>;
    struct Registry {
        std::mutex mutex;
        std::map<std::string, Slot> slots;
    };

    // Never destroyed: a session may still be running on a daemon thread at exit.
    static Registry& registry() {
        static Registry& all = *new Registry;
        return all;
    }

    Entry* entry_;
};

}  // namespace operators
