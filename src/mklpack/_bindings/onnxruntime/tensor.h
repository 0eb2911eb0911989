// A tensor as an operator sees it, and the errors that an operator throws. library.cpp makes each a status.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "_bindings/onnxruntime/ort_api.h"
#include "_engine/rows.h"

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
Size size_of(const Dims& dims);

struct Tensor {
    const char* name;
    bool present = false;
    ort::Type type = ort::any_type;
    Dims dims;
    const void* data = nullptr;

    const float* floats() const { return static_cast<const float*>(data); }
    Size size() const { return size_of(dims); }
    // 0 for a type whose values are not whole bytes.
    Size size_in_bytes() const;
    // These pass an absent tensor.
    void need_axes(size_t count, ort::Code code = ort::invalid_argument) const;
    void need_shape(std::initializer_list<int64_t> shape, ort::Code code = ort::invalid_argument) const;
};

// What an operator declares of one of its inputs.
struct Input {
    const char* name;
    ort::Type type;
    ort::Presence presence;
};

// The tensor in `value`, which is NULL for an absent one. Throws unless it is as declared.
Tensor read_tensor(const OrtValue* value, const Input& declared);

}  // namespace operators
