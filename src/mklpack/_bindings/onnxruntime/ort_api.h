// The part of ONNX Runtime's C interface that the operators use. Its wheel has no header, and its tables only grow.
// tools/check_ort_api.cpp compares these declarations with the real header's.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef ORT_API_VERSION
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;
enum ONNXTensorElementDataType : unsigned;
enum OrtCustomOpInputOutputCharacteristic : unsigned;
enum OrtErrorCode : unsigned;
enum OrtMemType : int;
#endif

namespace ort {

constexpr uint32_t version = 17;  // the first with KernelContext_ParallelFor

using Code = OrtErrorCode;
constexpr Code fail = Code(1), invalid_argument = Code(2), runtime_exception = Code(6);

using Type = ONNXTensorElementDataType;
constexpr Type any_type = Type(0), float32 = Type(1), uint8 = Type(2), int8 = Type(3), int32 = Type(6);
constexpr Type int64 = Type(7), boolean = Type(9);
// The size of a value of each type, as far as bfloat16. Strings have none.
constexpr int type_bytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};

using Presence = OrtCustomOpInputOutputCharacteristic;
constexpr Presence required = Presence(0), optional = Presence(1), variadic = Presence(2);

constexpr OrtMemType default_memory = OrtMemType(0);

// ENTRY(its place in OrtApi, its name, result, parameters)
#define MKLPACK_ORT_ENTRIES(ENTRY)                                                                                  \
    ENTRY(0, CreateStatus, OrtStatus*, (OrtErrorCode, const char*))                                                 \
    ENTRY(1, GetErrorCode, OrtErrorCode, (const OrtStatus*))                                                        \
    ENTRY(2, GetErrorMessage, const char*, (const OrtStatus*))                                                      \
    ENTRY(26, CreateCustomOpDomain, OrtStatus*, (const char*, OrtCustomOpDomain**))                                 \
    ENTRY(27, CustomOpDomain_Add, OrtStatus*, (OrtCustomOpDomain*, const OrtCustomOp*))                             \
    ENTRY(28, AddCustomOpDomain, OrtStatus*, (OrtSessionOptions*, OrtCustomOpDomain*))                              \
    ENTRY(51, GetTensorMutableData, OrtStatus*, (OrtValue*, void**))                                                \
    ENTRY(60, GetTensorElementType, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType*))     \
    ENTRY(61, GetDimensionsCount, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, size_t*))                          \
    ENTRY(62, GetDimensions, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, int64_t*, size_t))                      \
    ENTRY(65, GetTensorTypeAndShape, OrtStatus*, (const OrtValue*, OrtTensorTypeAndShapeInfo**))                    \
    ENTRY(85, KernelInfoGetAttribute_float, OrtStatus*, (const OrtKernelInfo*, const char*, float*))                \
    ENTRY(86, KernelInfoGetAttribute_int64, OrtStatus*, (const OrtKernelInfo*, const char*, int64_t*))              \
    ENTRY(87, KernelInfoGetAttribute_string, OrtStatus*, (const OrtKernelInfo*, const char*, char*, size_t*))       \
    ENTRY(88, KernelContext_GetInputCount, OrtStatus*, (const OrtKernelContext*, size_t*))                          \
    ENTRY(90, KernelContext_GetInput, OrtStatus*, (const OrtKernelContext*, size_t, const OrtValue**))              \
    ENTRY(89, KernelContext_GetOutputCount, OrtStatus*, (const OrtKernelContext*, size_t*))                         \
    ENTRY(91, KernelContext_GetOutput, OrtStatus*, (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
    ENTRY(93, ReleaseStatus, void, (OrtStatus*))                                                                    \
    ENTRY(99, ReleaseTensorTypeAndShapeInfo, void, (OrtTensorTypeAndShapeInfo*))                                    \
    ENTRY(230, KernelInfo_GetInputCount, OrtStatus*, (const OrtKernelInfo*, size_t*))                               \
    ENTRY(245, KernelInfo_GetLogger, OrtStatus*, (const OrtKernelInfo*, const OrtLogger**))                         \
    ENTRY(249, KernelInfoGetConstantInput_tensor, OrtStatus*,                                                       \
          (const OrtKernelInfo*, size_t, int*, const OrtValue**))                                                   \
    ENTRY(274, KernelContext_ParallelFor, OrtStatus*,                                                               \
          (const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

// The entries above, copied out of ONNX Runtime's table.
struct Api {
#define MKLPACK_DECLARE(place, name, Result, parameters) Result(*name) parameters;
    MKLPACK_ORT_ENTRIES(MKLPACK_DECLARE)
#undef MKLPACK_DECLARE
};

// OrtApiBase
struct ApiBase {
    const OrtApi* (*GetApi)(uint32_t version);
};

// OrtCustomOp, as far as `version` goes.
struct CustomOp {
    uint32_t version;
    void* (*CreateKernel)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*);
    const char* (*GetName)(const OrtCustomOp*);
    const char* (*GetExecutionProviderType)(const OrtCustomOp*);
    Type (*GetInputType)(const OrtCustomOp*, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp*);
    Type (*GetOutputType)(const OrtCustomOp*, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp*);
    void (*KernelCompute)(void*, OrtKernelContext*);
    void (*KernelDestroy)(void*);
    Presence (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
    Presence (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
    OrtMemType (*GetInputMemoryType)(const OrtCustomOp*, size_t);
    int (*GetVariadicInputMinArity)(const OrtCustomOp*);
    int (*GetVariadicInputHomogeneity)(const OrtCustomOp*);
    int (*GetVariadicOutputMinArity)(const OrtCustomOp*);
    int (*GetVariadicOutputHomogeneity)(const OrtCustomOp*);
    OrtStatus* (*CreateKernelV2)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
    OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
    OrtStatus* (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
    int (*GetStartVersion)(const OrtCustomOp*);
    int (*GetEndVersion)(const OrtCustomOp*);
};

}  // namespace ort
