// What a kernel sees of one run: its tensors, and the session's threads.
#pragma once

#include "_bindings/onnxruntime/tensor.h"

namespace operators {

// A caller may bind one buffer as an input and as an output. A kernel never sees that: it is given a copy of one.
class Call {
public:
    static constexpr size_t most_inputs = 32, most_outputs = 8;

    Call(OrtKernelContext* context, const std::vector<Input>& inputs, int threads);
    Call(const Call&) = delete;
    // It has the type that the operator declared, and is present if that was required. Ask before writing anything.
    Tensor input(size_t index) const;
    // NULL if the node lacks it, and perhaps if it is empty.
    float* output(size_t index, const Dims& dims) const;
    const Threads* threads() const { return &threads_; }
    // After the kernel: moves to its place any output that was written elsewhere.
    void finish() const;

private:
    struct Memory {
        char* start;
        Size bytes;
    };
    // Those of a node's inputs or outputs that the kernel has been given.
    template <size_t most>
    struct Given {
        Memory memories[most];
        size_t count = 0;

        void add(Memory memory);
        bool overlap(Memory other) const;
    };
    struct Copy {
        Block block;
        Memory destination;  // empty for an input
    };

    char* new_copy(Size bytes, Memory destination) const;

    OrtKernelContext* context_;
    const std::vector<Input>& declared_;
    Lender lender_;
    Threads threads_;
    mutable Given<most_inputs> inputs_;
    mutable Given<most_outputs> outputs_;
    mutable std::vector<Copy> copies_;
};

}  // namespace operators
