// What the operators for one step of a cell and for a Loop of them share.
#pragma once

#include "_bindings/onnxruntime/packed_layer.h"

namespace operators {
namespace cell_node {

// The weights and the biases each have the input's side first.
enum { X, H, C, WEIGHTS, BIASES = WEIGHTS + 2, INPUTS = BIASES + 2 };

// Those inputs, and then some more.
std::vector<Input> inputs_and(std::initializer_list<Input> more);

std::shared_ptr<const PackedLayer> packed_cell(const Node& node);

// Throws unless the length of that axis and `count` are equal, or either is 1. `count` becomes the other.
void broadcast(const Tensor& tensor, size_t axis, Size& count);

// The rows of a matrix or a vector, whose number is broadcast with `count`. An absent one has NULL data.
Rows rows_of_operand(Tensor operand, Size width, Size& count);

}  // namespace cell_node
}  // namespace operators
