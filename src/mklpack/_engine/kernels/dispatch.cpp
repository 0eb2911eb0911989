// Lists the kernel builds and what each needs of the processor. This file is compiled for the baseline.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "_engine/kernels/kernels.h"
#include "_engine/system/system.h"

// Each build defines only what its sources do: see meson.build.
#define DECLARE(build)                                                           \
    namespace build {                                                            \
    const Kernels* kernels(ptrdiff_t);                                           \
    double fma_peak(ptrdiff_t);                                                  \
    extern const Format bfloat16_format, int8_format, int16_format;              \
    extern const Format vnni_int8_format, vnni_int16_format, winograd_format;    \
    }

DECLARE(generic)
DECLARE(arm_dot)
DECLARE(avx2)
DECLARE(avx512)
DECLARE(avx512_bf16)
DECLARE(emulated)
DECLARE(emulated_bf16)

namespace {

int always() { return 1; }

#if defined(__x86_64__)
// These also check that the operating system saves the registers.
#define HAS(feature) __builtin_cpu_supports(feature)
int has_avx2() { return HAS("avx2") && HAS("fma"); }
int has_avx512() { return has_avx2() && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"); }
int has_avx512_vnni() { return has_avx512() && HAS("avx512vnni"); }
int has_avx512_bf16() { return has_avx512_vnni() && HAS("avx512bf16"); }
int is_zen_with_avx512() { return has_avx512_bf16() && __builtin_cpu_is("amd"); }

// __builtin_cpu_supports knows AVX-VNNI only in recent compilers.
int has_avx2_vnni() {
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}
#endif

}  // namespace

#define INTEGERS(build) &build::int8_format, &build::int16_format
#define VNNI(build) &build::vnni_int8_format, &build::vnni_int16_format
// `floats` and `halves` are the builds that supply the float kernels and the bfloat16 product.
#define SET(name, supported, floats, halves, integers, int16_of_states) \
    {name, supported, floats::kernels, {nullptr, &halves::bfloat16_format, integers}, int16_of_states, floats::fma_peak}

const InstructionSet mklpack_instruction_sets[] = {
#if defined(__x86_64__)
    SET("avx512+zen", is_zen_with_avx512, avx512, avx512_bf16, VNNI(avx512), &avx512::winograd_format),
    SET("avx512+bf16", has_avx512_bf16, avx512, avx512_bf16, VNNI(avx512), nullptr),
    SET("avx512+vnni", has_avx512_vnni, avx512, avx512, VNNI(avx512), nullptr),
    SET("avx512", has_avx512, avx512, avx512, INTEGERS(avx512), nullptr),
    SET("avx2+vnni", has_avx2_vnni, avx2, avx2, VNNI(avx2), nullptr),
    SET("avx2", has_avx2, avx2, avx2, INTEGERS(avx2), nullptr),
#else
    SET("generic+sdot", has_arm_dot, generic, generic, INTEGERS(arm_dot), nullptr),
#endif
    SET("generic", always, generic, generic, INTEGERS(generic), nullptr),
    // After generic, so never chosen by default. They let the tests run on other processors than the kernels are for.
#ifdef __x86_64__
    SET("avx512+zen", has_avx512_bf16, avx512, avx512_bf16, VNNI(avx512), &avx512::winograd_format),
#endif
#ifdef MKLPACK_EMULATE_AVX512
    SET("emulated+bf16", has_avx2, emulated, emulated_bf16, INTEGERS(emulated), nullptr),
    SET("emulated", has_avx2, emulated, emulated, INTEGERS(emulated), nullptr),
#endif
    {},
};
