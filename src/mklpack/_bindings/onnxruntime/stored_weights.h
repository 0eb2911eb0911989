// Weights that a graph does not hold as float32: rounded ones in a converted file, ones that the host lends, or ones
// that an enclosing graph holds for several of those inside it.
//
// Such a tensor is one axis of uint8: a header, then a float32 scale for each unit if the values are whole numbers,
// then the values. onnx/_rewriting/stored_weights.py writes it.
#pragma once

#include "_bindings/onnxruntime/tensor.h"

namespace operators {

class StoredWeights {
public:
    static bool are_in(const Tensor& tensor) {
        return tensor.type == ort::uint8 && tensor.dims.size() == 1 && tensor.dims[0] >= Size(sizeof(Header));
    }
    // Throws unless the header agrees with the tensor's size.
    explicit StoredWeights(const Tensor& tensor);

    bool are_lent() const { return header_.encoding == LENT; }
    // Then the header has their checksum. ONNX Runtime makes a graph's kernels before those of the graphs inside it.
    bool are_outside() const { return header_.encoding == OUTSIDE; }
    uint64_t checksum_outside() const { return uint64_t(header_.units); }
    // Weights that are outside, which must have this one's size, in this one's shape.
    Tensor shaped(const Tensor& outside) const;
    // Others as a float32 tensor. Unless they are lent, its memory is put in `memory`.
    Tensor widen(Block& memory) const;

private:
    enum Encoding { LENT, BFLOAT16, INT8, INT16, OUTSIDE };
    struct Header {
        int64_t encoding, axes, dims[4];
        int64_t units, run;  // value i has scale i / run % units. Else `units` says where the weights are.
    };

    template <class Whole>
    void scale_into(float* out) const;

    Header header_;
    Tensor widened_;
    const char *scales_, *values_;
};

}  // namespace operators
