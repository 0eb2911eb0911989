// Products on int16 and int8 weights, by x86's dot products.
#include "_engine/kernels/gemm/vnni.h"

namespace MKLPACK_ISA {

extern const Format vnni_int16_format = narrow_format<Int16, VnniInt16>;
extern const Format vnni_int8_format = narrow_format<Int8, VnniInt8>;

}  // namespace MKLPACK_ISA
