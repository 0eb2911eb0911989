#include "_bindings/onnxruntime/node.h"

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

Size Tensor::size() const {
    Size count = 1;
    for (const int64_t length : dims) count = times(count, length);
    return count;
}

void Tensor::need_axes(size_t count, ort::Code code) const {
    if (present && dims.size() != count)
        throw Error{code, name + (" must have " + std::to_string(count)) + " axes, got shape " + text(dims)};
}

void Tensor::need_shape(std::initializer_list<int64_t> shape, ort::Code code) const {
    if (present && !std::equal(dims.begin(), dims.end(), shape.begin(), shape.end()))
        throw Error{code, name + (" must have shape " + text(shape)) + ", got " + text(dims)};
}

Size Attributes::integer(const char* name, Size least, Size most) const {
    int64_t value;
    check(api.KernelInfoGetAttribute_int64(info_, name, &value));
    if (value < least || value > most) {
        throw Error{ort::invalid_argument, name + (" must be from " + std::to_string(least)) + " to " +
                                               std::to_string(most) + ", got " + std::to_string(value)};
    }
    return value;
}

float Attributes::real(const char* name) const {
    float value;
    check(api.KernelInfoGetAttribute_float(info_, name, &value));
    return value;
}

std::string Attributes::string(const char* name) const {
    char value[64];
    size_t size = sizeof value;
    check(api.KernelInfoGetAttribute_string(info_, name, value, &size));
    return value;
}

Activation Attributes::activation(const std::string& name) const {
    return Activation{int(integer(name.c_str(), 0, ACT_COUNT - 1)), real((name + "_alpha").c_str()),
                      real((name + "_beta").c_str())};
}

Backend Attributes::backend(const char* precision) const {
    const int which = int(integer("backend", MP_NATIVE, mp_has_mkl() ? MP_MKL : MP_NATIVE));
    return mp_backend(which, item, int(integer(precision, 0, MP_PRECISIONS - 1)));
}

namespace {

void lend(void* context, int count, void (*work)(void*, size_t), void* argument) {
    // It reports only an exception from `work`, and the engine throws none.
    api.KernelContext_ParallelFor(static_cast<OrtKernelContext*>(context), work, size_t(count), 0, argument);
}

}  // namespace

Call::Call(OrtKernelContext* context, const std::vector<Input>& inputs, int threads)
    : context_(context), inputs_(inputs), lender_{lend, context, true}, threads_{threads, &lender_, nullptr} {}

Tensor Call::input(size_t index) const {
    const Input& declared = inputs_[index];
    Tensor tensor;
    tensor.name = declared.name;
    size_t count;
    const OrtValue* value = nullptr;
    check(api.KernelContext_GetInputCount(context_, &count));
    if (index < count) check(api.KernelContext_GetInput(context_, index, &value));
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
    check(api.GetDimensionsCount(info, &count));
    tensor.dims.resize(count);
    check(api.GetDimensions(info, tensor.dims.data(), count));
    void* data;
    check(api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    tensor.data = data;
    tensor.present = true;
    return tensor;
}

float* Call::output(size_t index, const Dims& dims) const {
    size_t count;
    OrtValue* value = nullptr;
    void* data = nullptr;
    check(api.KernelContext_GetOutputCount(context_, &count));
    if (index < count) check(api.KernelContext_GetOutput(context_, index, dims.data(), dims.size(), &value));
    if (value) check(api.GetTensorMutableData(value, &data));
    return static_cast<float*>(data);
}

}  // namespace operators
