// Loops over long arrays, which keep several cache lines or several chains of arithmetic in flight.
#pragma once

#include "_engine/kernels/simd/vec.h"

namespace MKLPACK_ISA {

template <class T> constexpr Size line = 64 / sizeof(T);
constexpr Size ahead_bytes = 2048;  // about what memory delivers while one request waits

// Asks for the cache line that lies `bytes` beyond each pointer.
template <class... T>
MKLPACK_INLINE void fetch(Size bytes, const T*... p) {
    // Added as integers, since the address may lie past the array.
    (__builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + size_t(bytes))), ...);
}

// Writes value(offset, count) to each vector of out, which may be one of value's inputs. Fetches `ahead` bytes ahead in
// out and `arrays`. Masked stores are slow on AMD, so the last vector overlaps the one before it instead.
template <class T, class Value, class... Arrays>
MKLPACK_INLINE void map_vectors(T* out, Size n, Value value, Size ahead, Arrays... arrays) {
    if (n < lanes<T>) return store(out, value(0, n), n);
    const Size end = n - lanes<T>;
    const Vec<T> last = value(end, Whole{});
    Size i = 0;
    for (; i + line<T> <= end; i += line<T>) {
        fetch(ahead, out + i, (arrays + i)...);
        Vec<T> values[line<T> / lanes<T>];
        MKLPACK_UNROLL
        for (Size j = 0; j < line<T>; j += lanes<T>) values[j / lanes<T>] = value(i + j, Whole{});
        MKLPACK_UNROLL
        for (Size j = 0; j < line<T>; j += lanes<T>) store(out + i + j, values[j / lanes<T>]);
    }
    fetch(ahead, out + i, (arrays + i)...);
    for (; i < end; i += lanes<T>) store(out + i, value(i, Whole{}));
    store(out + end, last);
}

// Calls use(offset, count, value(offset, count)) on each vector of [first, end). A value may be one long chain of
// dependent operations, so they are worked on `together` at a time, then in `fewer`, then singly. Each such group first
// calls prepare(offset) on its cache lines.
template <class T, Size together, Size... fewer, class Prepare, class Value, class Use>
MKLPACK_INLINE void for_chains(Size first, Size end, Prepare prepare, Value value, Use use) {
    constexpr Size step = together * lanes<T>;
    for (; first + step <= end; first += step) {
        Vec<T> values[together];
        MKLPACK_UNROLL
        for (Size i = 0; i < step; i += line<T>) prepare(first + i);
        MKLPACK_UNROLL
        for (Size v = 0; v < together; ++v) values[v] = value(first + v * lanes<T>, Whole{});
        MKLPACK_UNROLL
        for (Size v = 0; v < together; ++v) use(first + v * lanes<T>, Whole{}, values[v]);
    }
    if constexpr (sizeof...(fewer) > 0) {
        for_chains<T, fewer...>(first, end, prepare, value, use);
    } else {
        for_vectors<T>(end - first, [&](Size i, auto count) MKLPACK_LAMBDA {
            use(first + i, count, value(first + i, count));
        });
    }
}

}  // namespace MKLPACK_ISA
