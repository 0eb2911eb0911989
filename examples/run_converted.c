/* Runs a file from `mklpack convert` with ONNX Runtime's C interface, and no Python.
 *
 *     cc run_converted.c -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o run_converted
 *     ./run_converted LIBRARY fast.onnx input.f32 output.f32 50 1 40
 *
 * LIBRARY is a copy of the file at mklpack.onnx.library_path(), with libmklpack.so (on Windows, libmklpack.dll)
 * beside it. The model takes one float32 input, of the shape that is given. This writes its first output. */
#include <locale.h>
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

/* ONNX Runtime's paths are of wide characters on Windows. */
static const ORTCHAR_T* path_of(const char* argument) {
    static wchar_t wide[32768];
    if (sizeof(ORTCHAR_T) == 1) return (const ORTCHAR_T*)argument;
    if (mbstowcs(wide, argument, 32767) == (size_t)-1) fail("a path is not in this locale's encoding");
    return (const ORTCHAR_T*)wide;
}

static FILE* open_file(const char* path, const char* mode) {
    FILE* file = fopen(path, mode);
    if (!file) perror(path), exit(1);
    return file;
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
    const int axes = argc - 5;
    if (axes < 0 || axes > MOST_AXES) fail("usage: run_converted LIBRARY MODEL INPUT OUTPUT LENGTH...");
    setlocale(LC_CTYPE, "");
    ort = OrtGetApiBase()->GetApi(23);  // that of ONNX Runtime 1.23, which every later release has too
    if (!ort) fail("this needs ONNX Runtime 1.23 or later");

    OrtEnv* env;
    OrtSessionOptions* options;
    OrtSession* session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "run_converted", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->RegisterCustomOpsLibrary_V2(options, path_of(argv[1]))); /* the one line that a converted file needs */
    check(ort->CreateSession(env, path_of(argv[2]), options, &session));

    OrtAllocator* allocator;
    OrtValue *input, *output = NULL;
    int64_t shape[MOST_AXES];
    void* values;
    for (int axis = 0; axis < axes; ++axis) shape[axis] = atoll(argv[5 + axis]);
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->CreateTensorAsOrtValue(allocator, shape, axes, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
    check(ort->GetTensorMutableData(input, &values));
    FILE* file = open_file(argv[3], "rb");
    if (fread(values, sizeof(float), count_of(input), file) != count_of(input)) fail("the input is too short");
    fclose(file);

    char *input_name, *output_name;
    check(ort->SessionGetInputName(session, 0, allocator, &input_name));
    check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
    check(ort->Run(session, NULL, (const char* const*)&input_name, (const OrtValue* const*)&input, 1,
                   (const char* const*)&output_name, 1, &output));
    check(ort->GetTensorMutableData(output, &values));
    file = open_file(argv[4], "wb");
    if (fwrite(values, sizeof(float), count_of(output), file) != count_of(output) || fclose(file) != 0)
        fail("the output could not be written");

    check(ort->AllocatorFree(allocator, input_name));
    check(ort->AllocatorFree(allocator, output_name));
    ort->ReleaseValue(input);
    ort->ReleaseValue(output);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
