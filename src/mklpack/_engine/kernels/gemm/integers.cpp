// Products on int16 and int8 weights.
#include "_engine/kernels/gemm/integers.h"

namespace MKLPACK_ISA {

extern const Format int16_format = narrow_format<Int16>;
extern const Format int8_format = narrow_format<Int8>;

}  // namespace MKLPACK_ISA
