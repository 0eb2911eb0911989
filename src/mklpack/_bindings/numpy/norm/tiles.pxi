# Cuts an (outer, channels, inner) array into tiles for the passes of norm.h: groups of channels by bands of rows.
# The shape alone fixes the tiles and the order in which their sums are added, so the thread count changes no bit.

cdef extern from "_engine/kernels/pointwise/norm.h" nogil:
    ctypedef struct NormTile:
        Size rows, slots, run, stride
        const char* x
        const char* dy
        char* out
        char* copy

    enum:
        NORM_CENTRE, NORM_SCALE, NORM_OFFSET
        NORM_INV_STD, NORM_DY_CENTRE, NORM_DY_SLOPE, NORM_DX_OFFSET, NORM_COEFFICIENTS

    ctypedef struct Passes "struct NormKernels":
        void (*sums)(const NormTile*, const double*, double*, double*) noexcept nogil
        void (*affine)(const NormTile*, Rows) noexcept nogil
        void (*input_gradient)(const NormTile*, Rows) noexcept nogil

cdef enum:
    TILE_ELEMENTS = 32768  # x, dy and dx of one float32 tile fit a 512 KB cache
    ROW_ELEMENTS = 512  # a tile's rows are at least this long, for the prefetcher
    LONG_RUN = 48  # shorter runs waste too much of their last vector, so each of their elements gets a slot
    NARROW_ROW = 128  # shorter rows are joined end to end


cdef struct Tiles:
    Size outer, channels, inner, itemsize
    Size run, spread  # a channel has `spread` slots of `run` elements in each row of the array
    Size joined  # rows of the array in one row of a tile; the last band may be a shorter row of what is left over
    Size rows, slots  # after joining
    Size group_size, groups, band_size, bands


cdef inline double element(const void* data, Size i, Size itemsize) noexcept nogil:
    return (<const float*>data)[i] if itemsize == 4 else (<const double*>data)[i]


cdef inline void set_element(void* data, Size i, Size itemsize, double value) noexcept nogil:
    if itemsize == 4:
        (<float*>data)[i] = <float>value
    else:
        (<double*>data)[i] = value


cdef inline Tiles cut(Size outer, Size channels, Size inner, Size itemsize, bint summing) noexcept nogil:
    """Sums are followed by another visit, so their groups are narrow enough to stay in cache."""
    cdef Tiles t
    cdef Size width = channels * inner
    t.outer, t.channels, t.inner, t.itemsize = outer, channels, inner, itemsize
    t.run = inner if inner >= LONG_RUN else 1
    t.spread, t.joined = inner // t.run, 1
    if t.run == 1 and width < NARROW_ROW and outer >= 256:
        t.joined = min(round_up(NARROW_ROW // width, 16), outer // 256 * 16)
    t.rows, t.slots = outer // t.joined, channels * t.spread * t.joined

    t.group_size = TILE_ELEMENTS // (outer * inner if summing or t.run == 1 else inner)
    t.group_size = max(t.group_size, divide_up(ROW_ELEMENTS, inner))
    if t.run == 1:
        t.group_size = round_up(t.group_size, 16)  # whole vectors
    t.group_size = min(t.group_size, channels)
    t.groups = divide_up(channels, t.group_size)
    t.band_size = divide_up(2 * TILE_ELEMENTS, t.group_size * inner * t.joined)
    t.bands = divide_up(t.rows, t.band_size) + (outer % t.joined != 0)
    return t


cdef inline Size slots_in(const Tiles* t, Size band) noexcept nogil:
    return t.slots if band * t.band_size < t.rows else t.outer % t.joined * t.channels * t.spread


cdef inline NormTile tile_at(const Tiles* t, const NormTile* arrays, Size first, Size end, Size band) noexcept nogil:
    """Channels [first, end) in one band of the arrays."""
    cdef NormTile tile
    cdef Size row = min(band * t.band_size, t.rows)
    tile.rows, tile.run = max(min(t.band_size, t.rows - row), 1), t.run
    tile.slots = (end - first) * t.spread if t.joined == 1 else slots_in(t, band)  # joined rows are one group
    tile.stride = t.slots * t.run * t.itemsize
    cdef Size at = row * tile.stride + first * t.inner * t.itemsize
    tile.x = arrays.x + at
    tile.dy = arrays.dy + at if arrays.dy else NULL
    tile.out = arrays.out + at if arrays.out else NULL
    tile.copy = arrays.copy + at if arrays.copy else NULL
    return tile


cdef inline void set_slots(const Tiles* t, void* slots, Size itemsize, Size channel, double value) noexcept nogil:
    cdef Size row, i
    if t.slots == t.channels:
        set_element(slots, channel, itemsize, value)
        return
    for row in range(t.joined):
        for i in range(t.spread):
            set_element(slots, (row * t.channels + channel) * t.spread + i, itemsize, value)


cdef inline double total(const Tiles* t, const double* sums, int which, Size channel) noexcept nogil:
    """The channel's plain sum (0) or sum of products (1), over all its slots in sums, which is (bands, 2, slots)."""
    cdef double result = 0, part
    cdef Size band, slot, end, i
    if t.slots == t.channels:
        for band in range(t.bands):
            result += sums[(2 * band + which) * t.slots + channel]
        return result
    for band in range(t.bands):
        part, slot, end = 0, channel * t.spread, slots_in(t, band)
        while slot < end:
            for i in range(t.spread):
                part += sums[(2 * band + which) * t.slots + slot + i]
            slot += t.channels * t.spread
        result += part
    return result
