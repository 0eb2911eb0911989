// What the nodes of one session share.
#pragma once

#include <atomic>
#include <map>

#include "_bindings/onnxruntime/tensor.h"

namespace operators {

class Session {
public:
    static std::shared_ptr<Session> of(const OrtKernelInfo* info);
    // 0 if the size of its pool is not known.
    explicit Session(int threads);

    // How many threads a call should plan for.
    int threads(OrtKernelContext* context);
    // Of one of its constants. That is read once, however many steps of an unrolled loop use it.
    uint64_t checksum_of(const Tensor& constant);
    // The one with that checksum, from a node that was made earlier; absent if there is none.
    Tensor constant_with(uint64_t checksum) const;

private:
    const int most_threads_;
    std::atomic<int> threads_;
    std::atomic<uint32_t> calls_{0};
    std::map<std::pair<const void*, Size>, uint64_t> checksums_;
    std::map<uint64_t, Tensor> constants_;
};

}  // namespace operators
