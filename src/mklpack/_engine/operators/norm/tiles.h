// Cuts an (outer, channels, inner) array into tiles for batch norm's kernels: groups of channels by bands of rows.
// The shape alone fixes the tiles and the order in which their sums are added, so the thread count changes no bit.
#pragma once

#include "_engine/kernels/norm/table.h"
#include "_engine/rows.h"

namespace batch_norm {

constexpr Size tile_elements = 32768;  // x, dy and dx of one float32 tile fit a 512 KB cache
constexpr Size row_elements = 512;     // a tile's rows are at least this long, for the prefetcher
constexpr Size long_run = 48;          // shorter runs waste too much of their last vector, so each element gets a slot
constexpr Size narrow_row = 128;       // shorter rows are joined end to end

// Channels [first, end).
struct Channels {
    Size first, end;
};

struct Tiles {
    Size outer, channels, inner, itemsize;
    Size run, spread;  // a channel has `spread` slots of `run` elements in each row of the array
    Size joined = 1;   // rows of the array in one row of a tile; the last band may be a shorter row of what is left
    Size rows, slots;  // after joining
    Size group_size, groups, band_size, bands;

    // Sums are followed by another visit, so their groups are narrow enough to stay in cache.
    Tiles(const NormDescription& norm, bool summing)
        : outer(norm.outer), channels(norm.channels), inner(norm.inner), itemsize(norm.backend.kernels->itemsize) {
        const Size width = channels * inner;
        run = inner >= long_run ? inner : 1;
        spread = inner / run;
        if (run == 1 && width < narrow_row && outer >= 256)
            joined = std::min(round_up(narrow_row / width, 16), outer / 256 * 16);
        rows = outer / joined;
        slots = channels * spread * joined;

        group_size = tile_elements / (summing || run == 1 ? outer * inner : inner);
        group_size = std::max(group_size, divide_up(row_elements, inner));
        if (run == 1) group_size = round_up(group_size, 16);  // whole vectors
        group_size = std::min(group_size, channels);
        groups = divide_up(channels, group_size);
        band_size = divide_up(2 * tile_elements, group_size * inner * joined);
        bands = divide_up(rows, band_size) + (outer % joined != 0);
    }

    Channels group(Size index) const { return {index * group_size, std::min((index + 1) * group_size, channels)}; }

    Size slots_in(Size band) const { return band * band_size < rows ? slots : outer % joined * channels * spread; }

    // Some channels in one band of `arrays`, of which only the pointers are read.
    NormTile tile(const NormTile& arrays, Channels these, Size band) const {
        const Size row = std::min(band * band_size, rows), stride = slots * run * itemsize;
        const Size at = row * stride + these.first * inner * itemsize;
        return {std::max<Size>(std::min(band_size, rows - row), 1),
                joined == 1 ? (these.end - these.first) * spread : slots_in(band),  // joined rows are one group
                run,
                stride,
                bytes_on(arrays.x, at),
                bytes_on(arrays.dy, at),
                bytes_on(arrays.out, at),
                bytes_on(arrays.copy, at)};
    }

    template <class T>
    void set_slots(T* all, Size channel, double value) const {
        if (slots == channels) {
            all[channel] = T(value);
            return;
        }
        for (Size row = 0; row < joined; ++row)
            std::fill_n(all + (row * channels + channel) * spread, spread, T(value));
    }

    // A channel's plain sum (0) or sum of products (1), over all its slots in `sums`, which is (bands, 2, slots).
    double total(const double* sums, int which, Size channel) const {
        double result = 0;
        for (Size band = 0; band < bands; ++band) {
            const double* of_band = sums + (2 * band + which) * slots;
            result += slots == channels ? of_band[channel] : total_in_band(of_band, slots_in(band), channel);
        }
        return result;
    }

private:
    double total_in_band(const double* sums, Size count, Size channel) const {
        double result = 0;
        for (Size slot = channel * spread; slot < count; slot += channels * spread)
            for (Size i = 0; i < spread; ++i) result += sums[slot + i];
        return result;
    }
};

}  // namespace batch_norm
