// The inner loops of pooling.
#pragma once

#include "_engine/engine.h"

// Outputs [first, end) of one row of one image, each of the whole depth.
struct PoolingPiece {
    const char* image;
    char* y;  // of the first of them
    ptrdiff_t row, first, end;
};

struct PoolingKernels {
    // The scratch holds twice the values that the piece's windows span along the width.
    void (*run)(const PoolingDescription& pooling, const PoolingPiece& piece, void* scratch);
};
