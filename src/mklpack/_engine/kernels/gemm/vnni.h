// The Schemes of int16 and int8 for x86 processors that have dot products, at either width. Rows and weights are
// rounded and laid out as they are without them.
//
// The two instructions are written as assembly. Around the intrinsics, GCC 12 copies each sum to another register and
// back; and this way the compiler needs no flag, so it uses them nowhere else in the unit.
#pragma once

#include "_engine/kernels/gemm/integers.h"

#ifdef __AVX512F__
#define MKLPACK_VNNI(name) name " %2, %1, %0"
#else
#define MKLPACK_VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif

namespace MKLPACK_ISA {

struct VnniInt16 : Int16 {
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
        asm(MKLPACK_VNNI("vpdpwssd") : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
};

struct VnniInt8 : Int8 {
    static constexpr int sums = registers * 3 / 4, rows = lesser(6, sums / line_vectors);

    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
        asm(MKLPACK_VNNI("vpdpbusd") : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
};

}  // namespace MKLPACK_ISA
