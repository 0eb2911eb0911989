// The cross entropy of one row of scores.
#pragma once

#include "_engine/kernels/kernels.h"

constexpr ptrdiff_t no_target = -1;  // for a row that is ignored

struct CrossEntropyKernels {
    // log_softmax may be NULL.
    void (*forward)(const void* scores, ptrdiff_t classes, ptrdiff_t target, void* loss, void* log_softmax);
    void (*backward)(const void* log_softmax, ptrdiff_t classes, ptrdiff_t target, const void* dloss, void* dscores);
};
