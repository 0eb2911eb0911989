// A whole product with its bias and activation, on a call's threads.
#pragma once

#include "_engine/weights/matrix.h"

// As mp_dense_forward. With `descending` it walks the matrix from its end.
int multiply_rows(const Matrix& w, const DenseCall& call, bool descending, const Threads* threads);
