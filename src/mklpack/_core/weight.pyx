"""Packed weights: their lifetime, and how a product with one is cut into tiles and shared among threads."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from .backend cimport Engine
from .kernels cimport Format, Product, Tile, below, dense, divide_up, round_up
from .memory cimport block_free, block_new, rows_of
from .team cimport TEAM_MOST_TASKS, team_begin, team_end, team_run

cdef enum:
    OPERAND_ROWS = 132  # of a, that pass over the weights together; one span of them stays in L2 meanwhile
    FINISH_BYTES = 64 * 1024  # of c, between its product and its finish
    SHARE_WORK = 100000  # multiply-adds that pay for handing a task to a spinning thread
    STEAL_WORK = 4000000  # and for moving a task's weights to another core's cache


cdef inline Size columns_of(const Weight* w, Size units) noexcept nogil:
    return units if w.gates == 1 else w.gates * round_up(units, w.backend.kernels.lanes)


cdef Size weight_columns(const Weight* weight) noexcept nogil:
    return columns_of(weight, weight.units)


# ---- Packing ----

cdef struct Packing:
    Weight* weight
    Rows b
    bint transposed, failed
    Size parts


cdef void interleave_gates(const Weight* w, Rows b, Size unit, Size units, Rows out) noexcept nogil:
    cdef Size lanes = w.backend.kernels.lanes, size = w.k * w.backend.kernels.itemsize, gate, u
    cdef char* row
    for gate in range(w.gates):
        for u in range(round_up(units, lanes)):
            row = out.data + (u // lanes * w.gates * lanes + gate * lanes + u % lanes) * out.stride
            if u < units:
                memcpy(row, b.data + (gate * w.units + unit + u) * b.stride, size)
            else:
                memset(row, 0, size)


cdef void pack_part(void* context, Size part, int _thread) noexcept nogil:
    cdef Packing* job = <Packing*>context
    cdef const Weight* w = job.weight
    cdef Size item = w.backend.kernels.itemsize, block, unit, units
    cdef Rows source = dense(NULL, w.k * item + 64)
    if w.gates > 1:
        source.data = <char*>block_new(columns_of(w, min(w.block_units, w.units)) * source.stride, False)
        if not source.data:
            job.failed = True
            return
    for block in range(w.blocks * part // job.parts, w.blocks * (part + 1) // job.parts):
        unit = block * w.block_units
        units = min(w.block_units, w.units - unit)
        if w.gates > 1:
            interleave_gates(w, job.b, unit, units, source)
        else:
            source = below(job.b, unit, 0) if job.transposed else below(job.b, 0, unit * item)
        if w.backend.format.pack(source, job.transposed, w.k, columns_of(w, units), w.data + block * w.block_bytes):
            job.failed = True
    if w.gates > 1:
        block_free(source.data)


cdef bint pack_weight(Weight* weight, Backend backend, Rows b, bint transposed, Size k, Size units, Size gates,
                      Team* team) noexcept nogil:
    if k == 0 or units == 0:  # MKL refuses empty matrices
        backend.format = backend.kernels.format
    cdef const Format* format = backend.format
    weight.backend, weight.k, weight.units, weight.gates, weight.data = backend, k, units, gates, NULL
    if (k + 16.0) * (units + 16.0) * gates > 2.0 ** 56:
        return False
    weight.block_units = format.block_columns // (4 if gates == 3 else gates)
    weight.blocks = divide_up(units, weight.block_units)
    weight.block_bytes = round_up(format.packed_bytes(k, columns_of(weight, min(weight.block_units, units))), 64)
    if <double>weight.blocks * weight.block_bytes > 2.0 ** 60:
        return False
    weight.data = <char*>block_new(weight.blocks * weight.block_bytes, format.sparse)
    if not weight.data:
        return False
    cdef Packing job = Packing(weight, b, transposed, False, min(team.size, weight.blocks))
    team_run(team, pack_part, &job, job.parts)
    if job.failed:
        free_weight(weight)
    return not job.failed


cdef void free_weight(Weight* weight) noexcept nogil:
    block_free(weight.data)
    weight.data = NULL


@cython.auto_pickle(False)
cdef class Packed:
    """Owns one packed weight, whose values never change. Whoever computes with it holds a reference."""

    def __cinit__(self, Engine engine not None, cnp.ndarray b not None, bint transposed, Size gates=1):
        cdef Size k = b.shape[<int>transposed], units = b.shape[1 - <int>transposed] // gates
        cdef Rows rows = rows_of(b)
        cdef Team team
        with nogil:
            team_begin(&team, 16.0 * k * units * gates, 0)
            pack_weight(&self.weight, engine.backend, rows, transposed, k, units, gates, &team)
            team_end(&team)
        if not self.weight.data:
            raise MemoryError(f"no memory to pack a ({k}, {units * gates}) weight")

    def __dealloc__(self):
        free_weight(&self.weight)

    @property
    def nbytes(self):
        return self.weight.blocks * self.weight.block_bytes


# ---- Multiplying ----

cdef struct Plan:
    const Multiply* m
    Rows a
    Size row_parts, column_parts
    Size run  # the column parts that one thread starts with


cdef Size narrowed_bytes(const Weight* weight, Size rows) noexcept nogil:
    cdef const Format* format = weight.backend.format
    return rows * format.narrow_stride(weight.k) if format.narrow else 0


cdef double multiply_work(const Weight* weight, Size rows) noexcept nogil:
    # Fewer than four rows wait for the weights, and take about as long as four.
    return <double>weight.k * weight.units * weight.gates * (max(rows, 4) if rows else 0)


cdef Size threads_for(const Weight* weight, Size rows, Size most) noexcept nogil:
    return <Size>max(1.0, min(<double>most, multiply_work(weight, rows) / <double>SHARE_WORK))


cdef void multiply_blocks(const Multiply* m, Rows a, Size row, Size rows, Size first, Size end) noexcept nogil:
    cdef const Weight* w = m.weight
    cdef Size item = w.backend.kernels.itemsize, i, block, unit, pending = 0
    cdef Tile tile = Tile(row, rows, 0, 0)
    cdef Product p
    p.rows, p.k, p.a, p.accumulate, p.backwards = rows, w.k, below(a, row, 0), m.accumulate, m.backwards
    for i in range(first, end):
        block = first + end - 1 - i if m.backwards else i
        unit = block * w.block_units
        p.packed = w.data + block * w.block_bytes
        p.m = columns_of(w, min(w.block_units, w.units - unit))
        p.c = below(m.c, row, unit * w.gates * item)
        p.bias = <const char*>m.bias + unit * item if m.bias else NULL
        w.backend.format.multiply(&p)
        if not m.finish:
            continue
        if m.backwards or not tile.units:
            tile.unit = unit
        tile.units += min(w.block_units, w.units - unit)
        pending += rows * p.m * item
        if pending >= FINISH_BYTES or i == end - 1:
            m.finish(m.context, &tile)
            tile.units = pending = 0


cdef void multiply_part(void* context, Size index, int _thread) noexcept nogil:
    cdef const Plan* plan = <Plan*>context
    cdef const Multiply* m = plan.m
    cdef Size part = index // plan.row_parts, chunk = index % plan.row_parts, blocks = m.weight.blocks
    cdef Size height = m.rows // plan.row_parts, taller = m.rows % plan.row_parts
    if m.backwards:
        part += plan.run - 1 - 2 * (part % plan.run)
    multiply_blocks(m, plan.a, chunk * height + min(chunk, taller), height + (chunk < taller),
                    blocks * part // plan.column_parts, blocks * (part + 1) // plan.column_parts)


cdef bint columns_divide_well(const Weight* w, Size threads) noexcept nogil:
    cdef Size largest = 0, t
    for t in range(threads):
        largest = max(largest, min(w.blocks * (t + 1) // threads * w.block_units, w.units)
                      - w.blocks * t // threads * w.block_units)
    return 9 * largest * threads <= 10 * w.units


cdef void multiply(Team* team, const Multiply* m) noexcept nogil:
    cdef const Weight* w = m.weight
    cdef const Format* format = w.backend.format
    cdef Plan plan = Plan(m, m.a, 1, 1, 1)
    if m.rows == 0 or w.blocks == 0:
        return
    if format.narrow:
        plan.a = dense(m.narrowed, format.narrow_stride(w.k))
        format.narrow(m.a, m.rows, w.k, plan.a)
    if team.size == 1 and m.rows <= OPERAND_ROWS:
        multiply_blocks(m, plan.a, 0, m.rows, 0, w.blocks)
        return

    cdef double work = multiply_work(w, m.rows)
    plan.row_parts = divide_up(m.rows, OPERAND_ROWS)
    cdef Size threads = threads_for(w, m.rows, team.size)
    if threads > 1 and m.rows >= 8 * threads and not columns_divide_well(w, threads):
        plan.row_parts = min(round_up(plan.row_parts, threads), m.rows)
    else:
        # Each thread keeps the same columns from call to call, and with them its cache.
        threads = min(threads, w.blocks)
        plan.run = <Size>max(1.0, min(<double>(w.blocks // threads), 4.0, work / threads / <double>STEAL_WORK))
        plan.column_parts = threads * plan.run
    plan.row_parts = min(plan.row_parts, TEAM_MOST_TASKS // plan.column_parts)
    team_run(team, multiply_part, &plan, plan.row_parts * plan.column_parts)
