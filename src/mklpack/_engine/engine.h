/* The engine's interface. NumPy, cimport, PyTorch and ONNX Runtime all come in through it.
 *
 * Nothing here needs the GIL, and nothing checks its arguments: that is the job of each door. Strides count bytes,
 * and the values along an array's last axis are contiguous. docs/architecture.md explains the words. */
#ifndef MKLPACK_ENGINE_H
#define MKLPACK_ENGINE_H

#include <stdint.h>

#include "_engine/kernels/kernels.h"
#include "_engine/kernels/pointwise/softmax.h"
#include "_engine/kernels/recurrent/cell.h"
#include "_engine/system/team.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* What a call returns. After a failure its results may be partly written. */
enum { MP_OK = 0, MP_NO_MEMORY = 1, MP_STOPPED = -1 };

#include "_engine/weights/backend.h"
#include "_engine/weights/weights.h"

#include "_engine/operators/convolution/convolution.h"
#include "_engine/operators/cross_entropy/cross_entropy.h"
#include "_engine/operators/dense/dense.h"
#include "_engine/operators/formula/formula.h"
#include "_engine/operators/gating/gating.h"
#include "_engine/operators/norm/norm.h"
#include "_engine/operators/padding/padding.h"
#include "_engine/operators/pointwise/pointwise.h"
#include "_engine/operators/pooling/pooling.h"
#include "_engine/operators/recurrent/recurrent.h"
#include "_engine/operators/recurrent/stream.h"
#include "_engine/operators/scan/scan.h"
#include "_engine/operators/transpose/transpose.h"

#include "_engine/rules/rules.h"

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
