"""Batch normalisation: cuts an array into tiles, runs the passes of norm.h over them, and does the per-channel algebra.

Tiles are groups of channels by bands of rows. The shape alone fixes them and the order in which their sums are added,
so the thread count changes no bit. Where one band holds all the rows, a task takes its group through every step
while the data are still in cache.
"""

cimport numpy as cnp
from libc.math cimport NAN, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .backend cimport FULL, MKL, Engine, activation_of, find_backend
from .kernels cimport ACT_IDENTITY, Rows, VectorMath, below, dense, divide_up, round_up
from .memory cimport block_free, block_new, data_of, new_array
from .team cimport Team, team_begin, team_end, team_run

cnp.import_array()


cdef extern from "norm.h" nogil:
    enum:
        MATH_INV_SQRT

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
    MOST_STEPS = 8


cdef struct Job

# Channels [first, end) in one band of rows. A step of algebra serves all the bands and ignores `band`.
ctypedef void (*Action)(const Job* job, Size first, Size end, Size band) noexcept nogil

cdef struct Step:
    Action action
    bint on_tiles

cdef struct Job:
    Norm norm
    const Passes* passes
    Size itemsize
    VectorMath wide_math

    Size run, spread  # a channel has `spread` slots of `run` elements in each row of the array
    Size joined  # rows of the array in one row of a tile; the last band may be a shorter row of what is left over
    Size rows, slots  # after joining
    Size group_size, groups, band_size, bands

    const char* x
    const char* dy
    char* out
    char* copy
    void* dweight
    void* dbias

    double* inv_std  # (channels)
    double* shift  # (slots)
    double* sums  # (bands, 2, slots)
    Rows coefficients  # (NORM_COEFFICIENTS, slots)

    Step steps[<int>MOST_STEPS]
    int step_count, current


cdef inline double element(const void* data, Size i, Size itemsize) noexcept nogil:
    return (<const float*>data)[i] if itemsize == 4 else (<const double*>data)[i]


cdef inline void set_element(void* data, Size i, Size itemsize, double value) noexcept nogil:
    if itemsize == 4:
        (<float*>data)[i] = <float>value
    else:
        (<double*>data)[i] = value


cdef inline double rounded(const Job* job, double value) noexcept nogil:
    return <double><float>value if job.itemsize == 4 else value


cdef inline double rounding_error(const Job* job, double value) noexcept nogil:
    return 0 if rounded(job, value) == value else value - rounded(job, value)


# ---- Tiles ----

cdef void plan(Job* job, const Norm* norm) noexcept nogil:
    job.norm, job.passes = norm[0], <const Passes*>norm.backend.kernels.norm
    job.itemsize = norm.backend.kernels.itemsize
    job.wide_math = NULL
    if norm.backend.math:
        job.wide_math = find_backend(MKL, 8, FULL).math
    job.x = job.dy = NULL
    job.out = job.copy = NULL
    job.step_count = 0

    cdef Size width = norm.channels * norm.inner
    job.run = norm.inner if norm.inner >= LONG_RUN else 1
    job.spread, job.joined = norm.inner // job.run, 1
    if job.run == 1 and width < NARROW_ROW and norm.outer >= 256:
        job.joined = min(round_up(NARROW_ROW // width, 16), norm.outer // 256 * 16)
    job.rows, job.slots = norm.outer // job.joined, norm.channels * job.spread * job.joined

    job.group_size = max(TILE_ELEMENTS // (norm.outer * norm.inner), divide_up(ROW_ELEMENTS, norm.inner))
    if job.run == 1:
        job.group_size = round_up(job.group_size, 16)  # whole vectors
    job.group_size = min(job.group_size, norm.channels)
    job.groups = divide_up(norm.channels, job.group_size)
    job.band_size = divide_up(2 * TILE_ELEMENTS, job.group_size * norm.inner * job.joined)
    job.bands = divide_up(job.rows, job.band_size) + (norm.outer % job.joined != 0)


cdef inline Size slots_in(const Job* job, Size band) noexcept nogil:
    if band * job.band_size < job.rows:
        return job.slots
    return job.norm.outer % job.joined * job.norm.channels * job.spread


cdef NormTile tile_of(const Job* job, Size first, Size end, Size band) noexcept nogil:
    cdef NormTile tile
    cdef Size row = min(band * job.band_size, job.rows)
    tile.rows, tile.run = max(min(job.band_size, job.rows - row), 1), job.run
    tile.slots = (end - first) * job.spread if job.joined == 1 else slots_in(job, band)  # joined rows are one group
    tile.stride = job.slots * job.run * job.itemsize
    cdef Size at = row * tile.stride + first * job.norm.inner * job.itemsize
    tile.x = job.x + at
    tile.dy = job.dy + at if job.dy else NULL
    tile.out = job.out + at if job.out else NULL
    tile.copy = job.copy + at if job.copy else NULL
    return tile


cdef inline Rows coefficients_from(const Job* job, Size channel) noexcept nogil:
    return below(job.coefficients, 0, channel * job.spread * job.itemsize)


cdef inline void set_slots(const Job* job, void* slots, Size itemsize, Size channel, double value) noexcept nogil:
    cdef Size row, i
    if job.slots == job.norm.channels:
        set_element(slots, channel, itemsize, value)
        return
    for row in range(job.joined):
        for i in range(job.spread):
            set_element(slots, (row * job.norm.channels + channel) * job.spread + i, itemsize, value)


cdef inline void set_coefficient(const Job* job, int which, Size channel, double value) noexcept nogil:
    set_slots(job, below(job.coefficients, which, 0).data, job.itemsize, channel, value)


cdef inline double total(const Job* job, int which, Size channel) noexcept nogil:
    """The channel's plain sum (0) or sum of products (1), over all its slots in all the bands."""
    cdef double result = 0, part
    cdef Size band, slot, end, i
    for band in range(job.bands):
        part, slot, end = 0, channel * job.spread, slots_in(job, band)
        while slot < end:
            for i in range(job.spread):
                part += job.sums[(2 * band + which) * job.slots + slot + i]
            slot += job.norm.channels * job.spread
        result += part
    return result


# ---- Steps on tiles ----

cdef void sum_tile(const Job* job, const NormTile* tile, Size first, Size band) noexcept nogil:
    cdef double* plain = job.sums + 2 * band * job.slots + first * job.spread
    job.passes.sums(tile, job.shift + first * job.spread, plain, plain + job.slots)


cdef void sum_input(const Job* job, Size first, Size end, Size band) noexcept nogil:
    cdef NormTile tile = tile_of(job, first, end, band)
    sum_tile(job, &tile, first, band)


cdef void normalize(const Job* job, Size first, Size end, Size band) noexcept nogil:
    """out = the layer's output; or, given dy, the gradient of what the activation took."""
    cdef NormTile tile = tile_of(job, first, end, band)
    cdef const Backend* backend = job.norm.backend
    cdef Size rows = tile.rows, width = tile.slots * tile.run, row = 0, at, count
    cdef Size step = rows
    cdef bint activated = job.norm.activation.kind != ACT_IDENTITY
    if activated:  # a few rows at a time, so that the activation finds them in the nearest cache
        step = divide_up(2048, width) if width * job.itemsize == tile.stride else 1
    while row < rows:
        tile.rows = min(step, rows - row)
        at, count = tile.rows * tile.stride, tile.rows * width
        job.passes.affine(&tile, coefficients_from(job, first))
        if tile.dy:
            backend.kernels.activations.backward(
                &job.norm.activation, backend.math, tile.out, NULL, tile.dy, tile.out, count)
            tile.dy += at
        elif activated:
            backend.kernels.activations.forward(&job.norm.activation, backend.math, tile.out, tile.out, count)
        if tile.copy:
            tile.copy += at
        tile.x, tile.out, row = tile.x + at, tile.out + at, row + step


cdef NormTile gradient_tile(const Job* job, Size first, Size end, Size band) noexcept nogil:
    """Behind an activation, dy is what `normalize` left in out."""
    cdef NormTile tile = tile_of(job, first, end, band)
    if job.norm.activation.kind != ACT_IDENTITY:
        tile.dy = tile.out
    return tile


cdef void sum_gradient(const Job* job, Size first, Size end, Size band) noexcept nogil:
    cdef NormTile tile = gradient_tile(job, first, end, band)
    sum_tile(job, &tile, first, band)


cdef void input_gradient(const Job* job, Size first, Size end, Size band) noexcept nogil:
    cdef NormTile tile = gradient_tile(job, first, end, band)
    job.passes.input_gradient(&tile, coefficients_from(job, first))


cdef void scale_gradient(const Job* job, Size first, Size end, Size band) noexcept nogil:
    cdef NormTile tile = gradient_tile(job, first, end, band)
    tile.x = tile.dy
    job.passes.affine(&tile, coefficients_from(job, first))


# ---- Steps on channels ----

cdef void guess_mean(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    """Sums about one of the values do not cancel, and are exactly zero for a constant channel."""
    cdef Size c
    for c in range(first, end):
        set_slots(job, job.shift, 8, c, element(job.x, c * job.norm.inner, job.itemsize))


cdef void find_statistics(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    cdef double count = job.norm.outer * job.norm.inner, step, var
    cdef Size c
    for c in range(first, end):
        step = total(job, 0, c) / count
        var = total(job, 1, c) / count - step * step
        job.norm.mean[c], job.norm.var[c] = job.shift[c * job.spread] + step, 0 if var < 0 else var


cdef void shift_by_mean(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    cdef Size c
    for c in range(first, end):
        set_slots(job, job.shift, 8, c, job.norm.mean[c])


cdef inline double scale_of(const Job* job, Size channel) noexcept nogil:
    return job.inv_std[channel] * (element(job.norm.weight, channel, job.itemsize) if job.norm.weight else 1)


cdef void prepare_affine(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    cdef double bias
    cdef Size c
    for c in range(first, end):
        job.inv_std[c] = job.norm.var[c] + job.norm.eps
    if job.wide_math:
        job.wide_math(MATH_INV_SQRT, job.inv_std + first, job.inv_std + first, end - first)
    else:
        for c in range(first, end):
            job.inv_std[c] = 1 / sqrt(job.inv_std[c])
    for c in range(first, end):
        bias = element(job.norm.bias, c, job.itemsize) if job.norm.bias else 0
        set_coefficient(job, NORM_CENTRE, c, job.norm.mean[c])
        set_coefficient(job, NORM_SCALE, c, scale_of(job, c))
        set_coefficient(job, NORM_OFFSET, c, bias - rounding_error(job, job.norm.mean[c]) * scale_of(job, c))


cdef void find_gradients(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    """With n = (x - mean) inv_std: dweight = sum(dy n), and dx = scale (dy - mean(dy) - n mean(dy n))."""
    cdef double count = job.norm.outer * job.norm.inner, dweight, dbias, rest
    cdef Size c
    for c in range(first, end):
        dbias, dweight = total(job, 0, c), total(job, 1, c) * job.inv_std[c]
        if job.dweight:
            set_element(job.dweight, c, job.itemsize, dweight)
        if job.dbias:
            set_element(job.dbias, c, job.itemsize, dbias)
        rest = rounding_error(job, job.norm.mean[c]) * job.inv_std[c] * dweight / count
        set_coefficient(job, NORM_INV_STD, c, job.inv_std[c])
        set_coefficient(job, NORM_DY_CENTRE, c, dbias / count)
        set_coefficient(job, NORM_DY_SLOPE, c, dweight / count)
        set_coefficient(job, NORM_DX_OFFSET, c, (rest - rounding_error(job, dbias / count)) * scale_of(job, c))


cdef void keep_only_scale(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    cdef Size c
    for c in range(first, end):
        set_coefficient(job, NORM_CENTRE, c, 0)
        set_coefficient(job, NORM_OFFSET, c, 0)


# ---- Running the steps ----

cdef void on_channels(Job* job, Action action) noexcept nogil:
    job.steps[job.step_count] = Step(action, False)
    job.step_count += 1


cdef void on_tiles(Job* job, Action action) noexcept nogil:
    job.steps[job.step_count] = Step(action, True)
    job.step_count += 1


cdef inline void run_step(const Job* job, int step, Size group, Size band) noexcept nogil:
    cdef Size first = group * job.group_size
    job.steps[step].action(job, first, min(first + job.group_size, job.norm.channels), band)


cdef void run_all_steps(void* context, Size group, int _thread) noexcept nogil:
    cdef int step
    for step in range((<Job*>context).step_count):
        run_step(<Job*>context, step, group, 0)


cdef void run_current_step(void* context, Size index, int _thread) noexcept nogil:
    cdef const Job* job = <Job*>context
    run_step(job, job.current, index % job.groups, index // job.groups)


cdef int run(Job* job, bint summing) noexcept nogil:
    cdef Size padded = round_up(job.slots, 16), sums = 2 * job.bands * job.slots if summing else 0
    cdef double elements = job.norm.outer * job.norm.channels * job.norm.inner
    cdef Team team
    cdef char* scratch = <char*>block_new(8 * ((NORM_COEFFICIENTS + 2) * padded + sums), False)
    if not scratch:
        return -1
    job.coefficients = dense(scratch, padded * job.itemsize)
    job.inv_std = <double*>scratch + NORM_COEFFICIENTS * padded
    job.shift, job.sums = job.inv_std + padded, job.inv_std + 2 * padded
    team_begin(&team, elements * (3 * job.step_count), 0)
    if job.bands == 1:
        team_run(&team, run_all_steps, job, job.groups)
    else:
        job.current = 0
        while job.current < job.step_count:
            team_run(&team, run_current_step, job, job.groups * (job.bands if job.steps[job.current].on_tiles else 1))
            job.current += 1
    team_end(&team)
    block_free(scratch)
    return 0


cdef void fill(void* data, Size count, Size itemsize, double value) noexcept nogil:
    cdef Size i
    for i in range(count if data else 0):
        set_element(data, i, itemsize, value)


cdef int norm_forward(const Norm* norm, const void* x, void* y, void* copy) noexcept nogil:
    cdef Job job
    if norm.outer == 0 or norm.inner == 0:
        if norm.batch_statistics:
            fill(norm.mean, norm.channels, 8, NAN)
            fill(norm.var, norm.channels, 8, NAN)
        return 0
    plan(&job, norm)
    job.x, job.out, job.copy = <const char*>x, <char*>y, <char*>copy
    if norm.batch_statistics:
        on_channels(&job, guess_mean)
        on_tiles(&job, sum_input)
        on_channels(&job, find_statistics)
        if job.itemsize == 8:  # the sums have no digits to spare for a poor guess, so they are taken again
            on_channels(&job, shift_by_mean)
            on_tiles(&job, sum_input)
            on_channels(&job, find_statistics)
    on_channels(&job, prepare_affine)
    on_tiles(&job, normalize)
    return run(&job, norm.batch_statistics)


cdef int norm_backward(const Norm* norm, const void* x, const void* dy, void* dx, void* dweight,
                       void* dbias) noexcept nogil:
    cdef Job job
    cdef bint summing = dweight or dbias or (dx and norm.batch_statistics)
    cdef void* spare = NULL
    cdef int status
    if norm.outer == 0 or norm.inner == 0 or not (dx or summing):
        fill(dweight, norm.channels, norm.backend.kernels.itemsize, 0)
        fill(dbias, norm.channels, norm.backend.kernels.itemsize, 0)
        return 0
    plan(&job, norm)
    job.x, job.dy, job.out, job.dweight, job.dbias = <const char*>x, <const char*>dy, <char*>dx, dweight, dbias
    on_channels(&job, prepare_affine)
    if norm.activation.kind != ACT_IDENTITY:
        on_tiles(&job, normalize)
        if not dx:
            spare = block_new(norm.outer * norm.channels * norm.inner * job.itemsize, False)
            if not spare:
                return -1
            job.out = <char*>spare
    if summing:
        on_channels(&job, shift_by_mean)
        on_tiles(&job, sum_gradient)
        on_channels(&job, find_gradients)
    if dx and norm.batch_statistics:
        on_tiles(&job, input_gradient)
    elif dx:
        on_channels(&job, keep_only_scale)
        on_tiles(&job, scale_gradient)
    status = run(&job, summing)
    block_free(spare)
    return status


cdef void norm_read_running(const Norm* norm, const void* running_mean, const void* running_var) noexcept nogil:
    cdef Size c, itemsize = norm.backend.kernels.itemsize
    for c in range(norm.channels):
        norm.mean[c], norm.var[c] = element(running_mean, c, itemsize), element(running_var, c, itemsize)


cdef inline void blend(void* running, Size i, Size itemsize, double momentum, double value) noexcept nogil:
    # A side whose weight is zero is left out, since it may be infinite.
    if momentum == 1:
        set_element(running, i, itemsize, value)
    elif momentum != 0:
        set_element(running, i, itemsize, (1 - momentum) * element(running, i, itemsize) + momentum * value)


cdef void norm_update_running(const Norm* norm, double momentum, bint unbiased, void* running_mean,
                              void* running_var) noexcept nogil:
    cdef Size c, itemsize = norm.backend.kernels.itemsize
    cdef double count = norm.outer * norm.inner
    cdef double correction = count / (count - 1) if unbiased else 1
    for c in range(norm.channels):
        blend(running_mean, c, itemsize, momentum, norm.mean[c])
        blend(running_var, c, itemsize, momentum, norm.var[c] * correction)


# ---- For Python ----

cdef class Running:
    """Running statistics. The arrays change in place, but only with the GIL held, so each use of them is atomic."""

    cdef readonly cnp.ndarray mean, var, batches

    def __cinit__(self, cnp.ndarray mean not None, cnp.ndarray var not None, cnp.ndarray batches not None):
        self.mean, self.var, self.batches = mean, var, batches

    def copies(self):
        """(mean, var, batches) at one instant."""
        cdef cnp.ndarray array
        cdef tuple arrays = (self.mean, self.var, self.batches)
        cdef list copies = [new_array(array.ndim, array.shape, cnp.PyArray_TYPE(array)) for array in arrays]
        for i in range(3):  # NumPy's own copy would release the GIL
            memcpy(data_of(copies[i]), data_of(arrays[i]), cnp.PyArray_NBYTES(arrays[i]))
        return copies


cdef class Pass:
    """One normalisation of an (outer, channels, inner) array: by `running`, or by its own statistics if that is None."""

    cdef Norm norm
    cdef tuple owners
    cdef cnp.ndarray moments

    def __cinit__(self, Engine engine not None, tuple shape not None, double eps, cnp.ndarray weight, cnp.ndarray bias,
                  activation, Running running):
        self.owners = engine, weight, bias
        self.norm.backend, self.norm.eps, self.norm.batch_statistics = &engine.backend, eps, running is None
        self.norm.outer, self.norm.channels, self.norm.inner = shape
        self.norm.weight, self.norm.bias, self.norm.activation = data_of(weight), data_of(bias), activation_of(activation)
        self.moments = new_array(2, [2, self.norm.channels], cnp.NPY_DOUBLE)
        self.norm.mean = <double*>data_of(self.moments)
        self.norm.var = self.norm.mean + self.norm.channels
        if running is not None:
            norm_read_running(&self.norm, data_of(running.mean), data_of(running.var))

    def statistic(self, Size which):
        """A copy of the mean (0) or the variance (1)."""
        return self.moments[which].copy()

    def forward(self, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray copy=None):
        cdef void* source = data_of(x)
        cdef void* target = data_of(y)
        cdef void* kept = data_of(copy)
        cdef int failed
        with nogil:
            failed = norm_forward(&self.norm, source, target, kept)
        if failed:
            raise MemoryError("no memory for batch normalisation")

    def backward(self, cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray dx, cnp.ndarray dweight,
                 cnp.ndarray dbias):
        cdef void* data[5]
        data[:] = [data_of(x), data_of(dy), data_of(dx), data_of(dweight), data_of(dbias)]
        cdef int failed
        with nogil:
            failed = norm_backward(&self.norm, data[0], data[1], data[2], data[3], data[4])
        if failed:
            raise MemoryError("no memory for batch normalisation's gradients")

    def update(self, Running running not None, momentum, bint unbiased):
        """Counts this batch into `running`. Without a momentum, all batches weigh the same."""
        cdef int64_t* batches = <int64_t*>data_of(running.batches)
        cdef double weight = 1 / (batches[0] + 1.0) if momentum is None else momentum
        norm_update_running(&self.norm, weight, unbiased, data_of(running.mean), data_of(running.var))
        batches[0] += 1
