// Compiles only if our declarations of ONNX Runtime's C interface agree with its header. tests/onnx/test_from_c.py
// compiles it.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "_bindings/onnxruntime/ort_api.h"

// Convertible, because some of the header's pointers are noexcept.
#define SAME_ENTRY(place, name, Result, parameters)                   \
    static_assert(offsetof(OrtApi, name) == place * sizeof(void*) && \
                  std::is_convertible_v<decltype(OrtApi::name), decltype(ort::Api::name)>);
MKLPACK_ORT_ENTRIES(SAME_ENTRY)

#define SAME_FIELD(type, name)                                              \
    static_assert(offsetof(Ort##type, name) == offsetof(ort::type, name) && \
                  std::is_convertible_v<decltype(Ort##type::name), decltype(ort::type::name)>)
SAME_FIELD(ApiBase, GetApi);
SAME_FIELD(CustomOp, version);
SAME_FIELD(CustomOp, GetName);
SAME_FIELD(CustomOp, GetExecutionProviderType);
SAME_FIELD(CustomOp, GetInputType);
SAME_FIELD(CustomOp, GetInputTypeCount);
SAME_FIELD(CustomOp, GetOutputType);
SAME_FIELD(CustomOp, GetOutputTypeCount);
SAME_FIELD(CustomOp, KernelDestroy);
SAME_FIELD(CustomOp, GetInputCharacteristic);
SAME_FIELD(CustomOp, GetOutputCharacteristic);
SAME_FIELD(CustomOp, GetInputMemoryType);
SAME_FIELD(CustomOp, GetVariadicInputMinArity);
SAME_FIELD(CustomOp, GetVariadicInputHomogeneity);
SAME_FIELD(CustomOp, CreateKernelV2);
SAME_FIELD(CustomOp, KernelComputeV2);
SAME_FIELD(CustomOp, InferOutputShapeFn);
SAME_FIELD(CustomOp, GetEndVersion);

static_assert(ort::version <= ORT_API_VERSION);
static_assert(ort::fail == ORT_FAIL && ort::invalid_argument == ORT_INVALID_ARGUMENT);
static_assert(ort::runtime_exception == ORT_RUNTIME_EXCEPTION);
static_assert(ort::any_type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(ort::float32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && ort::int32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
static_assert(ort::int64 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 && ort::boolean == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
static_assert(ort::uint8 == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 && ort::int8 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
static_assert(ort::required == INPUT_OUTPUT_REQUIRED && ort::optional == INPUT_OUTPUT_OPTIONAL);
static_assert(ort::variadic == INPUT_OUTPUT_VARIADIC);
static_assert(std::extent_v<decltype(ort::type_bytes)> == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16 + 1);
static_assert(ort::default_memory == OrtMemTypeDefault);
