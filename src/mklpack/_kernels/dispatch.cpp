// Lists the kernel builds and what each needs of the processor. This file is compiled for the baseline.
#include "_kernels/kernels.h"

#define DECLARE(isa)                          \
    namespace isa {                           \
    const Kernels* kernels(ptrdiff_t);        \
    double fma_peak(ptrdiff_t);               \
    const Format* bfloat16_format();          \
    const Format* int8_format();              \
    }

DECLARE(generic)
DECLARE(avx2)
DECLARE(avx512)
DECLARE(avx512_vnni)
DECLARE(avx512_bf16)
DECLARE(emulated)
DECLARE(emulated_dot)

namespace {

int always() { return 1; }

#ifdef __x86_64__
// These also check that the operating system saves the registers.
#define HAS(feature) __builtin_cpu_supports(feature)
int has_avx2() { return HAS("avx2") && HAS("fma"); }
int has_avx512() { return has_avx2() && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"); }
int has_vnni() { return has_avx512() && HAS("avx512vnni"); }
int has_bf16() { return has_vnni() && HAS("avx512bf16"); }
#endif

}  // namespace

#define BUILD(name, supported, isa, narrow) \
    {name, supported, isa::kernels, narrow::bfloat16_format, narrow::int8_format, isa::fma_peak}

const InstructionSet mklpack_instruction_sets[] = {
#ifdef __x86_64__
    BUILD("avx512+bf16", has_bf16, avx512, avx512_bf16),
    BUILD("avx512+vnni", has_vnni, avx512, avx512_vnni),
    BUILD("avx512", has_avx512, avx512, avx512),
    BUILD("avx2", has_avx2, avx2, avx2),
#endif
    BUILD("generic", always, generic, generic),
#ifdef MKLPACK_EMULATE_AVX512
    // After generic, so never chosen by default.
    BUILD("emulated+bf16", has_avx2, emulated, emulated_dot),
    BUILD("emulated", has_avx2, emulated, emulated),
#endif
    {},
};
