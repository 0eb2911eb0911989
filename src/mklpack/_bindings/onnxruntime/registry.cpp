#include "_bindings/onnxruntime/registry.h"

#include "_engine/system/system.h"

namespace operators {
namespace {

std::mutex the_mutex;

void release_after_fork() { the_mutex.unlock(); }

[[maybe_unused]] const int fork_handlers = mp_at_fork([] { the_mutex.lock(); }, release_after_fork, release_after_fork);

}  // namespace

std::mutex& library_mutex() { return the_mutex; }

}  // namespace operators
