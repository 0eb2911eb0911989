// What an operator sees of ONNX Runtime: a node's attributes when it is made, and its tensors and threads at each call.
//
// A saved graph may hold anything, so an operator trusts neither. A fault is thrown, and library.cpp makes it a status.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "_engine/rows.h"
#include "_bindings/onnxruntime/ort_api.h"

namespace operators {

using Dims = std::vector<int64_t>;
constexpr Size item = sizeof(float);

extern ort::Api api;

// The code decides which exception Python raises. Each is the one that ONNX Runtime's own operator gives.
struct Error {
    ort::Code code;
    std::string message;
};

// Throws what ONNX Runtime reported, if anything.
void check(OrtStatus* status);

// The engine fails only for lack of memory.
inline void need_memory(bool got) {
    if (!got) throw std::bad_alloc();
}

// a * b, for sizes that no tensor in memory vouches for.
inline Size times(Size a, Size b) {
    Size product;
    need_memory(!__builtin_mul_overflow(a, b, &product) && product < Size(1) << 48);
    return product;
}

inline char* bytes(const void* data) { return static_cast<char*>(const_cast<void*>(data)); }
inline Rows rows_of(const float* data, Size stride) { return Rows{bytes(data), stride * item}; }

std::string text(const Dims& dims);

struct Tensor {
    const char* name;
    bool present = false;
    ort::Type type = ort::any_type;
    Dims dims;
    const void* data = nullptr;

    const float* floats() const { return static_cast<const float*>(data); }
    Size size() const;
    // These pass an absent tensor.
    void need_axes(size_t count, ort::Code code = ort::invalid_argument) const;
    void need_shape(std::initializer_list<int64_t> shape, ort::Code code = ort::invalid_argument) const;
};

class Attributes {
public:
    explicit Attributes(const OrtKernelInfo* info) : info_(info) {}
    Size integer(const char* name, Size least, Size most) const;
    bool flag(const char* name) const { return integer(name, 0, 1); }
    float real(const char* name) const;
    std::string string(const char* name) const;
    // From `name`, `name`_alpha and `name`_beta.
    Activation activation(const std::string& name) const;
    // The node's backend, at the precision in the named attribute.
    Backend backend(const char* precision) const;

private:
    const OrtKernelInfo* info_;
};

struct Input {
    const char* name;
    ort::Type type;
    ort::Presence presence;
};

class Call {
public:
    Call(OrtKernelContext* context, const std::vector<Input>& inputs, int threads);
    Call(const Call&) = delete;
    // It has the type that the operator declared, and is present if that was required.
    Tensor input(size_t index) const;
    // NULL if the node lacks it, and perhaps if it is empty.
    float* output(size_t index, const Dims& dims) const;
    // The session's own.
    const Threads* threads() const { return &threads_; }

private:
    OrtKernelContext* context_;
    const std::vector<Input>& inputs_;
    Lender lender_;
    Threads threads_;
};

// One node. Any number of threads may compute at once.
struct Kernel {
    virtual ~Kernel() = default;
    virtual void compute(const Call& call) const = 0;
};

struct Operator {
    const char* name;
    std::vector<Input> inputs;
    size_t outputs;  // all float32
    std::unique_ptr<Kernel> (*make)(const Attributes& attributes);
};

template <class Made>
std::unique_ptr<Kernel> make(const Attributes& attributes) {
    return std::make_unique<Made>(attributes);
}

extern const Operator recurrent, cell, dense, convolution;

}  // namespace operators
