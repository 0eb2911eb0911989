// Shapes that broadcast, as in NumPy.
#pragma once

#include "_bindings/onnxruntime/tensor.h"

namespace operators {

// The shape that two broadcast to.
inline Dims broadcast(Dims a, Dims b) {
    if (a.size() < b.size()) a.swap(b);
    Dims both = a;
    for (size_t axis = 0, offset = a.size() - b.size(); axis < b.size(); ++axis) {
        int64_t& size = both[offset + axis];
        if (size == 1) size = b[axis];
        if (b[axis] != size && b[axis] != 1)
            throw Error{ort::fail, "cannot broadcast shapes " + text(a) + " and " + text(b)};
    }
    return both;
}

// Where value `index` of an array of shape `whole` lies in one that broadcasts to it.
inline Size place_in(const Dims& part, const Dims& whole, Size index) {
    Size place = 0, stride = 1;
    for (size_t i = 1; i <= part.size(); ++i) {
        const Size size = part[part.size() - i], whole_size = whole[whole.size() - i];
        place += size == 1 ? 0 : index % whole_size * stride;
        index /= whole_size, stride *= size;
    }
    return place;
}

}  // namespace operators
