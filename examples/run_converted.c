/* Runs a file from `mklpack convert` with ONNX Runtime's C interface, and no Python.
 *
 *     cc run_converted.c -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o run_converted
 *     ./run_converted LIBRARY fast.onnx 50 1 40 < input.f32 > output.f32
 *
 * LIBRARY is a copy of the file at mklpack.onnx.library_path(), with libmklpack.so beside it. The model takes one
 * float32 input, of the shape that is given. This writes its first output. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_AXES = 8 };

static const OrtApi* ort;

static void fail(const char* message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(OrtStatus* status) {
    if (status) fail(ort->GetErrorMessage(status));
}

static size_t count_of(const OrtValue* tensor) {
    OrtTensorTypeAndShapeInfo* info;
    size_t count;
    check(ort->GetTensorTypeAndShape(tensor, &info));
    check(ort->GetTensorShapeElementCount(info, &count));
    ort->ReleaseTensorTypeAndShapeInfo(info);
    return count;
}

int main(int argc, char** argv) {
    const int axes = argc - 3;
    if (axes < 0 || axes > MOST_AXES) fail("usage: run_converted LIBRARY MODEL LENGTH... < input > output");
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!ort) fail("ONNX Runtime is older than its header");

    OrtEnv* env;
    OrtSessionOptions* options;
    OrtSession* session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "run_converted", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->RegisterCustomOpsLibrary_V2(options, argv[1])); /* the one line that a converted file needs */
    check(ort->CreateSession(env, argv[2], options, &session));

    OrtAllocator* allocator;
    OrtValue *input, *output = NULL;
    int64_t shape[MOST_AXES];
    void* values;
    for (int axis = 0; axis < axes; ++axis) shape[axis] = atoll(argv[3 + axis]);
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->CreateTensorAsOrtValue(allocator, shape, axes, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
    check(ort->GetTensorMutableData(input, &values));
    if (fread(values, sizeof(float), count_of(input), stdin) != count_of(input)) fail("the input is too short");

    char *input_name, *output_name;
    check(ort->SessionGetInputName(session, 0, allocator, &input_name));
    check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
    check(ort->Run(session, NULL, (const char* const*)&input_name, (const OrtValue* const*)&input, 1,
                   (const char* const*)&output_name, 1, &output));
    check(ort->GetTensorMutableData(output, &values));
    fwrite(values, sizeof(float), count_of(output), stdout);

    check(ort->AllocatorFree(allocator, input_name));
    check(ort->AllocatorFree(allocator, output_name));
    ort->ReleaseValue(input);
    ort->ReleaseValue(output);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
