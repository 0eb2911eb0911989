// Moves frames between a call's arrays, strips, and the rows of a product. See table.h.
#pragma once

#include "_engine/kernels/convolution/table.h"
#include "_engine/kernels/exports.h"
#include "_engine/kernels/simd/array_loops.h"
#include "_engine/kernels/simd/reductions.h"

namespace MKLPACK_ISA {
namespace {

template <class T>
MKLPACK_INLINE const T* values_at(const char* bytes) { return reinterpret_cast<const T*>(bytes); }

template <class T>
MKLPACK_INLINE T value_or(const char* values, Size index, T absent) {
    return values ? values_at<T>(values)[index] : absent;
}

template <class T, size_t... i>
MKLPACK_INLINE Vec<T> even_lanes(Vec<T> low, Vec<T> high, std::index_sequence<i...>) {
    return shuffle<(2 * i)...>(low, high);
}

// With a few frames, the long loop is the one over the channels.
template <class T>
MKLPACK_INLINE void copy_column(Rows from, Size count, Rows to) {
    if (from.stride == sizeof(T) && to.stride == sizeof(T)) return void(memcpy(to.data, from.data, count * sizeof(T)));
    _Pragma("GCC unroll 4")
    for (Size i = 0; i < count; ++i) *row_of<T>(to, i) = *row_of<const T>(from, i);
}

template <class T>
void read_strip(Strided x, Size channels, Size frames, Rows strip) {
    constexpr Size item = sizeof(T);
    if (x.channel == item && x.frame != item && lesser(channels, frames) >= lanes<T>)
        return transpose_matrix<T>(Rows{const_cast<char*>(x.data), x.frame}, frames, channels, strip);
    if (frames < lanes<T>) {
        for (Size i = 0; i < frames; ++i) {
            const Rows column{const_cast<char*>(x.data) + i * x.frame, x.channel};
            copy_column<T>(column, channels, {strip.data + i * item, strip.stride});
        }
        return;
    }
    for (Size c = 0; c < channels; ++c) {
        const char* from = x.data + c * x.channel;
        T* to = row_of<T>(strip, c);
        if (x.frame != item) {
            Size i = 0;
            for (; x.frame == 2 * item && i + lanes<T> < frames; i += lanes<T>) {
                const T* pairs = values_at<T>(from) + 2 * i;
                store(to + i, even_lanes<T>(load(pairs), load(pairs + lanes<T>), std::make_index_sequence<lanes<T>>{}));
            }
            for (; i < frames; ++i) to[i] = *values_at<T>(from + i * x.frame);
            continue;
        }
        // A row is too short for the processor to foresee, and the next ones lie far away.
        const T* row = values_at<T>(from);
        for (Size i = 0; i < frames - lanes<T>; i += lanes<T>) {
            fetch(2 * x.channel, row + i);
            store(to + i, load(row + i));
        }
        fetch(2 * x.channel, row + frames - 1);
        store(to + frames - lanes<T>, load(row + frames - lanes<T>));
    }
}

template <class T>
void scale_strip(Rows strip, Size channels, Size frames, const char* scales) {
    for (Size c = 0; c < channels; ++c) {
        T* row = row_of<T>(strip, c);
        const T scale = values_at<T>(scales)[c];
        Size i = 0;
        for (; i + lanes<T> <= frames; i += lanes<T>) store(row + i, load(row + i) * scale);
        for (; i < frames; ++i) row[i] *= scale;
    }
}

template <class T, bool adds>
MKLPACK_INLINE void finish_rows(Rows sums, Size units, Size frames, const Finish f, Rows y) {
    for (Size u = 0; u < units; ++u) {
        const T unit_scale = value_or<T>(f.unit_scales, u, 1), bias = value_or<T>(f.bias, u, 0);
        const T *from = row_of<const T>(sums, u), *addend = adds ? row_of<const T>(f.addend, u) : nullptr;
        T* to = row_of<T>(y, u);
        if (frames < lanes<T>) {
            for (Size i = 0; i < frames; ++i) {
                const T sum = from[i] * unit_scale + bias;
                to[i] = adds ? sum + addend[i] : sum;
            }
            continue;
        }
        const auto vector = [&](Size i) MKLPACK_LAMBDA {
            fetch(2 * y.stride, to + i);
            Vec<T> sum = load(from + i) * unit_scale + bias;
            if constexpr (adds) {
                fetch(2 * f.addend.stride, addend + i);
                sum += load(addend + i);
            }
            store(to + i, sum);
        };
        for (Size i = 0; i < frames - lanes<T>; i += lanes<T>) vector(i);
        vector(frames - lanes<T>);
    }
}

template <class T>
void finish_strip(Rows sums, Size units, Size frames, const Finish& finish, Rows y) {
    if (finish.addend.data) finish_rows<T, true>(sums, units, frames, finish, y);
    else finish_rows<T, false>(sums, units, frames, finish, y);
}

template <class T>
void finish_frames(Rows sums, Size frames, Size units, const Finish& finish, Rows y) {
    const Finish f = finish;
    for (Size frame = 0; frame < frames; ++frame) {
        T* row = row_of<T>(sums, frame);
        for_vectors<T>(units, [&](Size u, auto count) MKLPACK_LAMBDA {
            Vec<T> sum = load(row + u);
            if (f.unit_scales) sum *= load(values_at<T>(f.unit_scales) + u, count);
            store(row + u, sum + (f.bias ? load(values_at<T>(f.bias) + u, count) : Vec<T>{}));
        });
        for (Size u = 0; f.addend.data && u < units; ++u) row[u] += row_of<const T>(f.addend, u)[frame];
        copy_column<T>({row_of<char>(sums, frame), sizeof(T)}, units, {y.data + frame * Size(sizeof(T)), y.stride});
    }
}

// For a strip in which each tap's values are contiguous.
template <class T>
MKLPACK_INLINE void transpose_into_windows(Taps from, Size channels, Size taps, Size outputs, Rows windows) {
    const char* channel = from.data;
    for (Size column = 0, tap = 0; column < channels * taps; column += lanes<T>) {
        const T* rows[lanes<T>];
        for (Size i = 0; i < lanes<T>; ++i) {
            rows[i] = values_at<T>(column + i < channels * taps ? channel + tap * from.tap : from.data);
            if (++tap == taps) tap = 0, channel += from.channel;
        }
        for (Size output = 0; output < outputs; output += lanes<T>) {
            Vec<T> square[lanes<T>];
            MKLPACK_UNROLL
            for (Size i = 0; i < lanes<T>; ++i) square[i] = load(rows[i] + output);
            transpose<T>(square);
            MKLPACK_UNROLL
            for (Size i = 0; i < lanes<T>; ++i)
                if (output + i < outputs) store(row_of<T>(windows, output + i) + column, square[i]);
        }
    }
}

template <class T>
void make_windows(Taps from, Size channels, Size taps, Size outputs, Rows windows) {
    constexpr Size item = sizeof(T);
    const bool runs = from.tap == item && taps > 1;
    if (from.output == item && (runs ? outputs >= lanes<T> && 2 * taps < lanes<T> : 2 * outputs >= lanes<T>))
        return transpose_into_windows<T>(from, channels, taps, outputs, windows);
    for (Size output = 0; output < outputs; ++output) {
        const char* source = from.data + output * from.output;
        T* to = row_of<T>(windows, output);
        if (runs && taps <= lanes<T>) {
            _Pragma("GCC unroll 4")
            for (Size c = 0; c < channels; ++c) store(to + c * taps, load(values_at<T>(source + c * from.channel)));
            continue;
        }
        for (Size c = 0; runs && c < channels; ++c, source += from.channel, to += taps)
            for (Size i = 0; i < taps; i += lanes<T>) store(to + i, load(values_at<T>(source) + i));
        for (Size tap = 0; !runs && tap < taps; ++tap) {
            const Rows column{const_cast<char*>(source) + tap * from.tap, from.channel};
            copy_column<T>(column, channels, {reinterpret_cast<char*>(to + tap), taps * item});
        }
    }
}

// Each output is summed in the order of the taps.
template <class T>
void overlap_add(Rows products, Size frames, Size units, Size taps, Size stride, Size dilation, Size first, Size steps,
                 Rows strip) {
    for (Size u = 0; u < units; ++u) {
        T* to = row_of<T>(strip, u);
        if (dilation > 1 || stride == 1) {
            memset(to, 0, size_t(steps * stride) * sizeof(T));
            for (Size tap = 0; tap < taps; ++tap) {
                for (Size frame = 0; frame < frames; ++frame) {
                    const Size place = (first + frame) * stride + tap * dilation;
                    if (place >= 0 && place < steps * stride) to[place] += row_of<T>(products, frame)[u * taps + tap];
                }
            }
            continue;
        }
        // A step's outputs lie side by side, and so do the taps that they take from one frame.
        for (Size step = 0; step < steps; ++step) {
            const Size latest = lesser(step - first, frames - 1), skipped = (step - first - latest) * stride;
            for (Size phase = 0; phase < stride; phase += lanes<T>) {
                Vec<T> sum{};
                for (Size frame = latest, tap = skipped + phase; frame >= 0 && tap < taps; --frame, tap += stride) {
                    const T* from = row_of<const T>(products, frame) + u * taps + tap;
                    sum += taps - tap >= lesser(lanes<T>, stride - phase) ? load(from) : load(from, taps - tap);
                }
                store(to + step * stride + phase, sum);
            }
        }
    }
}

template <class T>
void weight_norm(Rows weights, Size rows, Size length, const char* gains, char* scales) {
    for (Size r = 0; r < rows; ++r) {
        const T squares = sum_of_squares(row_of<const T>(weights, r), length);
        reinterpret_cast<T*>(scales)[r] = values_at<T>(gains)[r] / sqrt(splat(squares))[0];
    }
}

// Whole vectors of peaks are written.
void raise_peaks(Rows strip, Size channels, Size frames, int* peaks) {
    for (Size i = 0; i < frames; i += lanes<int>) {
        Vec<int> peak = load(peaks + i);
        _Pragma("GCC unroll 4")
        for (Size c = 0; c < channels; ++c) {
            const Vec<int> size = Vec<int>(abs(load(row_of<const float>(strip, c) + i)));
            peak = size > peak ? size : peak;
        }
        store(peaks + i, peak);
    }
}

}  // namespace
}  // namespace MKLPACK_ISA
