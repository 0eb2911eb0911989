#include "_bindings/onnxruntime/host.h"

#include "_engine/engine.h"

namespace operators {
namespace {

constexpr Host no_host{MP_NATIVE, 0, false, 0, nullptr};
thread_local const Host* this_threads_host = nullptr;

}  // namespace

const Host& current_host() { return this_threads_host ? *this_threads_host : no_host; }

// NULL ends it.
extern "C" __attribute__((visibility("default"))) void mklpack_set_host(const Host* host) { this_threads_host = host; }

}  // namespace operators
