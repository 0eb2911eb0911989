#include "_bindings/onnxruntime/tensor.h"

namespace operators {

ort::Api api;

void check(OrtStatus* status) {
    if (!status) return;
    const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owner(status, api.ReleaseStatus);
    throw Error{api.GetErrorCode(status), api.GetErrorMessage(status)};
}

std::string text(const Dims& dims) {
    std::string list;
    for (const int64_t length : dims) list += (list.empty() ? "" : ", ") + std::to_string(length);
    return "(" + list + ")";
}

Size size_of(const Dims& dims) {
    Size count = 1;
    for (const int64_t length : dims) count = times(count, length);
    return count;
}

Size Tensor::size_in_bytes() const {
    return present && type < std::size(ort::type_bytes) ? size() * ort::type_bytes[type] : 0;
}

void Tensor::need_axes(size_t count, ort::Code code) const {
    if (present && dims.size() != count)
        throw Error{code, name + (" must have " + std::to_string(count)) + " axes, got shape " + text(dims)};
}

void Tensor::need_shape(std::initializer_list<int64_t> shape, ort::Code code) const {
    if (present && !std::equal(dims.begin(), dims.end(), shape.begin(), shape.end()))
        throw Error{code, name + (" must have shape " + text(shape)) + ", got " + text(dims)};
}

Tensor read_tensor(const OrtValue* value, const Input& declared) {
    Tensor tensor;
    tensor.name = declared.name;
    if (!value) {
        if (declared.presence == ort::required)
            throw Error{ort::invalid_argument, tensor.name + std::string(" is missing")};
        return tensor;
    }

    OrtTensorTypeAndShapeInfo* info;
    check(api.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
        info, api.ReleaseTensorTypeAndShapeInfo);
    check(api.GetTensorElementType(info, &tensor.type));
    if (declared.type != ort::any_type && tensor.type != declared.type)
        throw Error{ort::invalid_argument, tensor.name + std::string(" has the wrong type")};
    size_t axes;
    check(api.GetDimensionsCount(info, &axes));
    tensor.dims.resize(axes);
    check(api.GetDimensions(info, tensor.dims.data(), axes));
    void* data;
    check(api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    tensor.data = data;
    tensor.present = true;
    return tensor;
}

}  // namespace operators
