// The list of the cell kinds, and the operations on single rows that the time loop needs around them.
#include "_engine/kernels/recurrent/gru.h"
#include "_engine/kernels/recurrent/lstm.h"
#include "_engine/kernels/recurrent/rnn.h"

namespace MKLPACK_ISA {
namespace {

template <class T>
int describe(const RecurrentDescription* options, Size inputs, Cell* cell) {
    static constexpr struct {
        const char* name;
        void (*describe)(Describer<T>&);
    } kinds[] = {{"rnn", rnn::describe<T>}, {"lstm", lstm::describe<T>}, {"gru", gru::describe<T>}};
    *cell = Cell{};
    Describer<T> describer{*options, inputs, *cell};
    for (const auto& kind : kinds)
        if (strcmp(kind.name, options->kind) == 0) return kind.describe(describer), 1;
    return 0;
}

template <class T>
void interleave(const void* x, Size gates, Size units, const void* add, Size added, void* out) {
    for (Size gate = 0; gate < gates; ++gate) {
        for_vectors<T>(units, [&](Size i, auto count) {
            const Size place = i * gates + gate * lanes<T>;
            const Vec<T> value = x ? load(static_cast<const T*>(x) + gate * units + i, count) : Vec<T>{};
            store(static_cast<T*>(out) + place,
                  gate < added ? value + load(static_cast<const T*>(add) + place) : value);
        });
    }
}

template <class T, bool multiplies>
void combine(const void* a, const void* b, Size n, void* out) {
    for_vectors<T>(n, [&](Size i, auto count) {
        const Vec<T> x = load(static_cast<const T*>(a) + i, count), y = load(static_cast<const T*>(b) + i, count);
        store(static_cast<T*>(out) + i, multiplies ? x * y : x + y, count);
    });
}

// A unit's draw is a hash of its number and the key, so any thread can make any part of a mask, and make it again.
// The multipliers are those of MurmurHash3's finaliser.
template <class T>
void drop(const void* x, uint64_t key, double share, Size first, Size n, void* out) {
    using Words = typename VectorOf<uint32_t, lanes<T> * 4>::type;
    using Signed = typename VectorOf<int32_t, lanes<T> * 4>::type;
    const Vec<T> kept = splat(T(share < 1 ? 1 / (1 - share) : 0)), threshold = splat(T(float(share * 0x1p24)));
    Words ramp;
    for (Size lane = 0; lane < lanes<T>; ++lane) ramp[lane] = uint32_t(first + lane);
    for_vectors<T>(n, [&](Size i, auto count) {
        Words hash = (ramp + uint32_t(i)) * 0x9e3779b9u + uint32_t(key);
        hash = (hash ^ hash >> 16) * 0x85ebca6bu;
        hash = (hash ^ hash >> 13 ^ uint32_t(key >> 32)) * 0xc2b2ae35u;
        const Vec<T> draw = __builtin_convertvector(Signed((hash ^ hash >> 16) >> 8), Vec<T>);
        const Vec<T> mask = draw >= threshold ? kept : Vec<T>{};
        store(static_cast<T*>(out) + i, x ? load(static_cast<const T*>(x) + i, count) * mask : mask, count);
    });
}

}  // namespace

template <class T>
const RecurrentKernels* recurrent_kernels() {
    static constexpr RecurrentKernels kernels{describe<T>, interleave<T>, combine<T, false>, combine<T, true>, drop<T>};
    return &kernels;
}

template const RecurrentKernels* recurrent_kernels<float>();
template const RecurrentKernels* recurrent_kernels<double>();

}  // namespace MKLPACK_ISA
