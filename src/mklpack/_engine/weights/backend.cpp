// Combines the kernel builds, and MKL's table once it is loaded, into backends.
#include <atomic>

#include "_engine/engine.h"

namespace {

std::atomic<const InstructionSet*> chosen{nullptr};
std::atomic<const MklKernels* const*> mkl{nullptr};

// A table is made under a lock at its first use. That happens here, as the library loads, so no fork inherits it held.
__attribute__((constructor)) void make_tables() {
#ifdef __x86_64__
    __builtin_cpu_init();
#endif
    for (const InstructionSet* build = mklpack_instruction_sets; build->name; ++build)
        if (build->supported()) build->kernels(sizeof(float)), build->kernels(sizeof(double));
}

}  // namespace

const InstructionSet* mp_instruction_sets() { return mklpack_instruction_sets; }

const InstructionSet* mp_instruction_set() {
    const InstructionSet* build = chosen;
    if (build) return build;
    for (build = mklpack_instruction_sets; !build->supported();) ++build;
    return chosen = build;
}

void mp_set_instruction_set(const InstructionSet* build) { chosen = build; }

void mp_install_mkl(const MklKernels* const* kernels) { mkl = kernels; }

int mp_has_mkl() { return mkl != nullptr; }

Backend mp_backend(int which, ptrdiff_t itemsize, int precision) {
    const InstructionSet* build = mp_instruction_set();
    const Kernels* kernels = build->kernels(itemsize);
    const ptrdiff_t weight_bytes[MP_PRECISIONS] = {itemsize, 2, 1, 2};
    if (which == MP_NATIVE) {
        const Format* format = precision == MP_FULL ? kernels->format : build->narrow[precision];
        const Format* of_states = precision == MP_INT16 && build->int16_of_states ? build->int16_of_states : format;
        return {kernels, format, kernels->outer, nullptr, weight_bytes[precision], of_states, kernels->format, nullptr};
    }
    const MklKernels& table = *mkl.load()[kernels->lanes * itemsize >= 32];
    const bool wide = itemsize == 8;
    const Format* format = precision == MP_FULL ? table.format[wide] : table.narrow[precision];
    return {kernels, format, table.outer[wide], table.math[wide], weight_bytes[precision], format,
            table.format[wide], table.unpacked[wide]};
}
