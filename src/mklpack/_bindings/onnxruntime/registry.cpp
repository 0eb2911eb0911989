#include "_bindings/onnxruntime/registry.h"

#include <pthread.h>

namespace operators {
namespace {

std::mutex the_mutex;

void release_after_fork() { the_mutex.unlock(); }

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { the_mutex.lock(); }, release_after_fork, release_after_fork);

}  // namespace

std::mutex& library_mutex() { return the_mutex; }

}  // namespace operators
