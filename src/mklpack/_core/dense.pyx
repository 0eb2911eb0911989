"""Whole-matrix operations for Python: a product with bias and activation, and the sums behind weight gradients."""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from .backend cimport Backend, Engine, activation_of
from .kernels cimport ACT_IDENTITY, OUTER_SCRATCH_BYTES, Activation, Outer, Rows, Size, Tile, below, dense, divide_up
from .memory cimport apart, block_free, block_new, data_of, is_plain, new_array, rows_of
from .team cimport (
    FLUSH_SUBNORMALS, INTERRUPTIBLE, Team, raise_if_stopped, team_begin, team_end, team_run, team_stopped,
)
from .weight cimport Multiply, Packed, Weight, multiply, multiply_work, narrowed_bytes

cnp.import_array()

cdef enum:
    NARROWED_ROWS = 528  # at a time, so that the scratch does not grow with the input


cdef struct Finish:
    const Backend* backend
    Activation activation
    Rows z, y


cdef void activate_tile(const void* context, const Tile* tile) noexcept nogil:
    cdef const Finish* f = <const Finish*>context
    cdef Size row, offset = tile.unit * f.backend.kernels.itemsize
    for row in range(tile.row, tile.row + tile.rows):
        f.backend.kernels.activations.forward(
            &f.activation, f.backend.math, below(f.z, row, offset).data, below(f.y, row, offset).data, tile.units)


def matmul(Packed packed not None, cnp.ndarray a not None, cnp.ndarray out not None, *, bint accumulate=False,
           cnp.ndarray bias=None, activation=None, cnp.ndarray activated=None, bint flush=False):
    """out = a @ packed, plus out or a bias. An activation of that goes to `activated`, or else replaces it."""
    run_product(packed, a.shape[0], rows_of(a), rows_of(out), rows_of(out if activated is None else activated),
                accumulate, bias, activation, flush)


def try_matmul(Packed packed not None, a, out, cnp.ndarray bias=None, activation=None):
    """activation(a @ packed + bias), or None unless a and out are fit as they are: a short cut past Python."""
    cdef const Weight* w = &packed.weight
    cdef Size item = w.backend.kernels.itemsize
    cdef cnp.npy_intp[3] shape
    if not is_plain(a, item):
        return None
    cdef int ndim = cnp.PyArray_NDIM(a)
    if not (1 <= ndim <= 3 and cnp.PyArray_SIZE(a) and cnp.PyArray_DIM(a, ndim - 1) == w.k):
        return None
    memcpy(shape, cnp.PyArray_DIMS(a), ndim * sizeof(cnp.npy_intp))
    shape[ndim - 1] = w.units
    if out is None:
        out = new_array(ndim, shape, cnp.PyArray_TYPE(a))
    elif not (is_plain(out, item) and cnp.PyArray_ISWRITEABLE(out) and cnp.PyArray_NDIM(out) == ndim
              and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(out), shape, ndim) and apart(a, out)):
        return None
    cdef Rows y = dense(data_of(out), w.units * item)
    run_product(packed, cnp.PyArray_SIZE(a) // w.k, dense(data_of(a), w.k * item), y, y, False, bias, activation, False)
    return out


cdef int run_product(Packed packed, Size rows, Rows left, Rows z, Rows y, bint accumulate, cnp.ndarray bias, activation,
                     bint flush) except -1:
    cdef Size step = rows, row = 0
    cdef Finish finish
    cdef Multiply m = Multiply(&packed.weight, 0, left, z, data_of(bias), accumulate, False, NULL, NULL, &finish)
    cdef Team team
    if activation is not None:
        finish.backend, finish.activation = &packed.weight.backend, activation_of(activation)
        if finish.activation.kind != ACT_IDENTITY or y.data != z.data:
            m.finish = activate_tile
    if narrowed_bytes(m.weight, rows):
        step = min(rows, NARROWED_ROWS)
        m.narrowed = <char*>block_new(narrowed_bytes(m.weight, step), False)
        if not m.narrowed:
            raise MemoryError("no memory to quantise the input")
    # Alternate calls walk the weights in opposite orders, and so begin with what the cache still holds.
    m.backwards = packed.backwards = not packed.backwards
    with nogil:
        team_begin(&team, multiply_work(m.weight, rows), INTERRUPTIBLE | (FLUSH_SUBNORMALS if flush else 0))
        while row < rows and not team_stopped(&team):
            m.rows, m.a, m.c = min(step, rows - row), below(left, row, 0), below(z, row, 0)
            finish.z, finish.y = m.c, below(y, row, 0)
            multiply(&team, &m)
            row += step
        team_end(&team)
        block_free(m.narrowed)
    return raise_if_stopped(&team)


cdef struct Sums:
    const Backend* backend
    Outer whole  # without b, the sums of a's columns
    Size parts
    char* scratch


cdef void sum_part(void* context, Size part, int thread) noexcept nogil:
    cdef const Sums* job = <Sums*>context
    cdef Outer outer = job.whole
    cdef Size item = job.backend.kernels.itemsize, lines = divide_up(outer.m, 16)
    cdef Size first = lines * part // job.parts * 16
    outer.m = min(lines * (part + 1) // job.parts * 16, outer.m) - first
    outer.a = below(outer.a, 0, first * item)
    if outer.b.data:
        outer.c = below(outer.c, first, 0)
        job.backend.outer(&outer, job.scratch + thread * <Size>OUTER_SCRATCH_BYTES)
    else:
        job.backend.kernels.column_sums(outer.a, outer.rows, outer.m, outer.c.data + first * item)


cdef int run_sums(Sums* job, double work, bint flush) except -1:
    cdef Team team
    cdef bint has_memory = True
    with nogil:
        team_begin(&team, work, INTERRUPTIBLE | (FLUSH_SUBNORMALS if flush else 0))
        # Long sums are cut further, so that a signal is heard between the parts.
        job.parts = min(team.size * <Size>(1 + work / team.size / 1e9), divide_up(job.whole.m, 16))
        job.scratch = NULL
        if job.whole.b.data:
            job.scratch = <char*>block_new(team.size * <Size>OUTER_SCRATCH_BYTES, False)
            has_memory = job.scratch != NULL
        if has_memory:
            team_run(&team, sum_part, job, job.parts)
        team_end(&team)
        block_free(job.scratch)
    if not has_memory:
        raise MemoryError("no memory for a weight gradient")
    return raise_if_stopped(&team)


def outer(Engine engine not None, cnp.ndarray a not None, cnp.ndarray b not None, cnp.ndarray out not None, *,
          bint flush=False):
    """out = a.T @ b, with out contiguous."""
    cdef Sums job
    job.backend = &engine.backend
    job.whole = Outer(a.shape[0], a.shape[1], b.shape[1], rows_of(a), rows_of(b), rows_of(out))
    if job.whole.rows == 0:
        memset(data_of(out), 0, cnp.PyArray_NBYTES(out))
    else:
        run_sums(&job, (job.whole.rows + 16.0) * job.whole.m * job.whole.n, flush)


def column_sums(Engine engine not None, cnp.ndarray a not None, cnp.ndarray out not None, *, bint flush=False):
    """out = a.sum(axis=0)."""
    cdef Sums job
    job.backend, job.whole = &engine.backend, Outer(a.shape[0], a.shape[1], 1, rows_of(a), rows_of(None), rows_of(None))
    job.whole.c.data = <char*>data_of(out)
    run_sums(&job, 8.0 * job.whole.rows * job.whole.m, flush)
