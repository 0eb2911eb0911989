# Batch normalisation as a series of steps: passes over the tiles of an array, and algebra on its channels between them.
#
# Where one band holds all the rows, a task takes its group of channels through every step while they are in cache.

cdef struct Job
cdef struct Walk

# Channels [first, end) in one band of rows. A step of algebra serves all the bands and ignores `band`.
ctypedef void (*Action)(const Job* job, Size first, Size end, Size band) noexcept nogil
# Calls on_channels or on_tiles for each step, in order.
ctypedef void (*Steps)(Walk* walk) noexcept nogil

cdef struct Job:
    Norm norm
    const Passes* passes
    VectorMath wide_math
    Tiles tiles

    NormTile arrays  # only its pointers
    void* dweight
    void* dbias

    double* inv_std  # (channels)
    double* shift  # (slots)
    double* sums  # (bands, 2, slots), if summing
    Rows coefficients  # (NORM_COEFFICIENTS, slots)

    Steps steps
    bint summing, wants_dx

# One way through a job's steps: for one group of channels, or on a team for all, or with neither just to count them.
cdef struct Walk:
    const Job* job
    Size group
    Team* team
    int steps, visits
    Action action
    bint descending


cdef inline double rounded(const Job* job, double value) noexcept nogil:
    return <double><float>value if job.tiles.itemsize == 4 else value


cdef inline double rounding_error(const Job* job, double value) noexcept nogil:
    return 0 if rounded(job, value) == value else value - rounded(job, value)


cdef inline NormTile tile_of(const Job* job, Size first, Size end, Size band) noexcept nogil:
    return tile_at(&job.tiles, &job.arrays, first, end, band)


cdef inline Rows coefficients_from(const Job* job, Size channel) noexcept nogil:
    return submatrix(job.coefficients, 0, channel * job.tiles.spread * job.tiles.itemsize)


cdef inline void set_coefficient(const Job* job, int which, Size channel, double value) noexcept nogil:
    set_slots(&job.tiles, submatrix(job.coefficients, which, 0).data, job.tiles.itemsize, channel, value)


# ---- Steps on tiles ----

cdef void sum_tile(const Job* job, const NormTile* tile, Size first, Size band) noexcept nogil:
    cdef double* plain = job.sums + 2 * band * job.tiles.slots + first * job.tiles.spread
    job.passes.sums(tile, job.shift + first * job.tiles.spread, plain, plain + job.tiles.slots)


cdef void sum_input(const Job* job, Size first, Size end, Size band) noexcept nogil:
    cdef NormTile tile = tile_of(job, first, end, band)
    sum_tile(job, &tile, first, band)


cdef void normalize(const Job* job, Size first, Size end, Size band) noexcept nogil:
    """out = the layer's output; or, given dy, the gradient of what the activation took."""
    cdef NormTile tile = tile_of(job, first, end, band)
    cdef const c.Backend* backend = job.norm.backend
    cdef Size rows = tile.rows, width = tile.slots * tile.run, row = 0, at, count
    cdef Size step = rows
    cdef bint activated = job.norm.activation.kind != ACT_IDENTITY
    if activated:  # a few rows at a time, so that the activation finds them in the nearest cache
        step = divide_up(2048, width) if width * job.tiles.itemsize == tile.stride else 1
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
        set_slots(&job.tiles, job.shift, 8, c, element(job.arrays.x, c * job.norm.inner, job.tiles.itemsize))


cdef void find_statistics(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    cdef double count = job.norm.outer * job.norm.inner, step, var
    cdef Size c
    for c in range(first, end):
        step = total(&job.tiles, job.sums, 0, c) / count
        var = total(&job.tiles, job.sums, 1, c) / count - step * step
        job.norm.mean[c], job.norm.var[c] = job.shift[c * job.tiles.spread] + step, 0 if var < 0 else var


cdef void shift_by_mean(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    cdef Size c
    for c in range(first, end):
        set_slots(&job.tiles, job.shift, 8, c, job.norm.mean[c])


cdef inline double scale_of(const Job* job, Size channel) noexcept nogil:
    return job.inv_std[channel] * (element(job.norm.weight, channel, job.tiles.itemsize) if job.norm.weight else 1)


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
        bias = element(job.norm.bias, c, job.tiles.itemsize) if job.norm.bias else 0
        set_coefficient(job, NORM_CENTRE, c, job.norm.mean[c])
        set_coefficient(job, NORM_SCALE, c, scale_of(job, c))
        set_coefficient(job, NORM_OFFSET, c, bias - rounding_error(job, job.norm.mean[c]) * scale_of(job, c))


cdef void find_gradients(const Job* job, Size first, Size end, Size _band) noexcept nogil:
    """With n = (x - mean) inv_std: dweight = sum(dy n), and dx = scale (dy - mean(dy) - n mean(dy n))."""
    cdef double count = job.norm.outer * job.norm.inner, dweight, dbias, rest
    cdef Size c
    for c in range(first, end):
        dbias = total(&job.tiles, job.sums, 0, c)
        dweight = total(&job.tiles, job.sums, 1, c) * job.inv_std[c]
        if job.dweight:
            set_element(job.dweight, c, job.tiles.itemsize, dweight)
        if job.dbias:
            set_element(job.dbias, c, job.tiles.itemsize, dbias)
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

cdef void plan(Job* job, const Norm* norm, Steps steps, bint summing) noexcept nogil:
    job.norm, job.passes = norm[0], <const Passes*>norm.backend.kernels.norm
    job.tiles = cut(norm.outer, norm.channels, norm.inner, norm.backend.kernels.itemsize, summing)
    job.steps, job.summing, job.wide_math = steps, summing, NULL
    if norm.backend.math:
        job.wide_math = c.mp_backend(c.MP_MKL, 8, c.MP_FULL).math


cdef inline void run_action(const Job* job, Action action, Size group, Size band) noexcept nogil:
    cdef Size first = group * job.tiles.group_size
    action(job, first, min(first + job.tiles.group_size, job.norm.channels), band)


cdef void run_one_tile(void* context, Size index, int _thread) noexcept nogil:
    cdef const Walk* walk = <Walk*>context
    cdef Size groups = walk.job.tiles.groups
    if walk.descending:
        index = groups * walk.job.tiles.bands - 1 - index
    run_action(walk.job, walk.action, index % groups, index // groups)


cdef void take_step(Walk* walk, Action action, Size bands, bint descending) noexcept nogil:
    walk.steps += 1
    if walk.team:
        walk.action, walk.descending = action, descending
        c.mp_team_run(walk.team, run_one_tile, walk, walk.job.tiles.groups * bands)
    elif walk.group >= 0:
        run_action(walk.job, action, walk.group, 0)


cdef void on_channels(Walk* walk, Action action) noexcept nogil:
    take_step(walk, action, 1, False)


cdef void on_tiles(Walk* walk, Action action) noexcept nogil:
    """Alternate visits go in opposite orders, and so begin with what the cache still holds."""
    take_step(walk, action, walk.job.tiles.bands, walk.visits % 2)
    walk.visits += 1


cdef int walk_steps(const Job* job, Size group, Team* team) noexcept nogil:
    """Returns how many there are."""
    cdef Walk walk = Walk(job, group, team, 0, 0, NULL, False)
    job.steps(&walk)
    return walk.steps


cdef void run_one_group(void* context, Size group, int _thread) noexcept nogil:
    walk_steps(<Job*>context, group, NULL)


cdef int run(Job* job, bint interruptible) noexcept nogil:
    cdef Size padded = round_up(job.tiles.slots, 16), sums = 2 * job.tiles.bands * job.tiles.slots if job.summing else 0
    cdef double elements = job.norm.outer * job.norm.channels * job.norm.inner
    cdef Team team
    cdef char* scratch = <char*>c.mp_block_new(8 * ((NORM_COEFFICIENTS + 2) * padded + sums), False)
    if not scratch:
        return 1
    job.coefficients = dense(scratch, padded * job.tiles.itemsize)
    job.inv_std = <double*>scratch + NORM_COEFFICIENTS * padded
    job.shift, job.sums = job.inv_std + padded, job.inv_std + 2 * padded
    begin_team(&team, elements * (3 * walk_steps(job, -1, NULL)), interruptible)
    if job.tiles.bands == 1:
        c.mp_team_run(&team, run_one_group, job, job.tiles.groups)
    else:
        walk_steps(job, -1, &team)
    c.mp_team_end(&team)
    c.mp_block_free(scratch)
    return -1 if team.stopped else 0


cdef void fill(void* data, Size count, Size itemsize, double value) noexcept nogil:
    cdef Size i
    for i in range(count if data else 0):
        set_element(data, i, itemsize, value)


cdef void forward_steps(Walk* walk) noexcept nogil:
    if walk.job.norm.batch_statistics:
        on_channels(walk, guess_mean)
        on_tiles(walk, sum_input)
        on_channels(walk, find_statistics)
        if walk.job.tiles.itemsize == 8:  # the sums have no digits to spare for a poor guess, so they are taken again
            on_channels(walk, shift_by_mean)
            on_tiles(walk, sum_input)
            on_channels(walk, find_statistics)
    on_channels(walk, prepare_affine)
    on_tiles(walk, normalize)


cdef void backward_steps(Walk* walk) noexcept nogil:
    cdef const Job* job = walk.job
    on_channels(walk, prepare_affine)
    if job.norm.activation.kind != ACT_IDENTITY:
        on_tiles(walk, normalize)
    if job.summing:
        on_channels(walk, shift_by_mean)
        on_tiles(walk, sum_gradient)
        on_channels(walk, find_gradients)
    if job.wants_dx and job.norm.batch_statistics:
        on_tiles(walk, input_gradient)
    elif job.wants_dx:
        on_channels(walk, keep_only_scale)
        on_tiles(walk, scale_gradient)


cdef int norm_forward(const Norm* norm, const void* x, void* y, void* copy, bint interruptible) noexcept nogil:
    cdef Job job
    if norm.outer == 0 or norm.inner == 0:
        if norm.batch_statistics:
            fill(norm.mean, norm.channels, 8, NAN)
            fill(norm.var, norm.channels, 8, NAN)
        return 0
    plan(&job, norm, forward_steps, norm.batch_statistics)
    job.arrays.x, job.arrays.dy, job.arrays.out, job.arrays.copy = <const char*>x, NULL, <char*>y, <char*>copy
    return run(&job, interruptible)


cdef int norm_backward(const Norm* norm, const void* x, const void* dy, void* dx, void* dweight,
                       void* dbias, bint interruptible) noexcept nogil:
    cdef Job job
    cdef bint summing = dweight or dbias or (dx and norm.batch_statistics)
    cdef void* spare = NULL
    cdef int status
    if norm.outer == 0 or norm.inner == 0 or not (dx or summing):
        fill(dweight, norm.channels, norm.backend.kernels.itemsize, 0)
        fill(dbias, norm.channels, norm.backend.kernels.itemsize, 0)
        return 0
    plan(&job, norm, backward_steps, summing)
    job.arrays.x, job.arrays.dy, job.arrays.out, job.arrays.copy = <const char*>x, <const char*>dy, <char*>dx, NULL
    job.dweight, job.dbias, job.wants_dx = dweight, dbias, dx != NULL
    if norm.activation.kind != ACT_IDENTITY and not dx:
        spare = c.mp_block_new(norm.outer * norm.channels * norm.inner * job.tiles.itemsize, False)
        if not spare:
            return 1
        job.arrays.out = <char*>spare
    status = run(&job, interruptible)
    c.mp_block_free(spare)
    return status


# Sets norm's mean and var to running statistics, which have the element type.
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


# running += momentum (norm's statistic - running). The batch must have at least two values for each channel.
cdef void norm_update_running(const Norm* norm, double momentum, bint unbiased, void* running_mean,
                              void* running_var) noexcept nogil:
    cdef Size c, itemsize = norm.backend.kernels.itemsize
    cdef double count = norm.outer * norm.inner
    cdef double correction = count / (count - 1) if unbiased else 1
    for c in range(norm.channels):
        blend(running_mean, c, itemsize, momentum, norm.mean[c])
        blend(running_var, c, itemsize, momentum, norm.var[c] * correction)
