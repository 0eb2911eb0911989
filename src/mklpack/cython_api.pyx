"""The stable surface for other Cython extensions: it checks arguments and forwards to the core.

cython_api.pxd documents each function. An _f32 and _f64 pair shares one body, which takes the element's size.
"""

from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport isfinite
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from ._core cimport backend as core
from ._core cimport elementwise, norm
from ._core cimport weight as packing
from ._core.extents cimport Extent, clashes, is_possible, matrix, overlap, vector
from ._core.kernels cimport ACT_IDENTITY, Activation, Rows, Size, below, dense
from ._core.stepper cimport Stack, Stepper, advance
from ._core.team cimport FLUSH_SUBNORMALS, Team, team_begin, team_end

from . import backends
from .recurrent.base import Recurrent


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()

cdef extern from * nogil:
    enum:
        RELAXED "__ATOMIC_RELAXED"
        ACQUIRE "__ATOMIC_ACQUIRE"
        RELEASE "__ATOMIC_RELEASE"
    int atomic_load "__atomic_load_n"(const int*, int)
    void atomic_store "__atomic_store_n"(int*, int, int)
    int atomic_exchange "__atomic_exchange_n"(int*, int, int)


cdef const char* status_message(int status) noexcept nogil:
    if status == STATUS_OK:
        return "success"
    if status == STATUS_NULL_POINTER:
        return "a handle or a required array is NULL"
    if status == STATUS_BAD_SIZE:
        return "a size is negative or impossibly large, or batch statistics have one value per channel"
    if status == STATUS_BAD_STRIDE:
        return "a stride is shorter than its row, or impossibly large"
    if status == STATUS_WRONG_DTYPE:
        return "the handle holds the other element type"
    if status == STATUS_BAD_ARGUMENT:
        return "a backend, an activation or its parameters, eps or a row is out of range"
    if status == STATUS_OVERLAP:
        return "a result overlaps another array"
    if status == STATUS_BUSY:
        return "the stream is in use by another thread"
    if status == STATUS_NO_MKL:
        return "the mkl backend is not available; mklpack.info() says why"
    if status == STATUS_NO_MEMORY:
        return "out of memory"
    return "unknown status"


cdef inline int check(Extent array) noexcept nogil:
    if not array.data:
        return STATUS_NULL_POINTER
    if not is_possible(array.rows, array.columns, array.itemsize):
        return STATUS_BAD_SIZE
    if array.stride < array.columns or not is_possible(array.rows, array.stride, array.itemsize):
        return STATUS_BAD_STRIDE
    return STATUS_OK


cdef inline Rows rows_in(Extent array) noexcept nogil:
    return dense(array.data, array.stride * array.itemsize)


cdef inline Size volume(Size outer, Size middle, Size inner) noexcept nogil:
    """The elements in an array of three axes, or -1 if there can be no such array."""
    return outer * middle * inner if is_possible(outer, middle, inner) else -1


# ---- Backends ----

cdef enum:
    UNAVAILABLE = -1
    NOT_ASKED = -2

# What "auto" and "mkl" come to. Only Python can find that out, and it never changes, so each is asked once.
cdef int automatic = NOT_ASKED, mkl = NOT_ASKED


cdef int ask_python(int* answer) noexcept with gil:
    cdef int backend
    try:
        backend = BACKEND_MKL if backends.resolve("mkl" if answer == &mkl else "auto") == "mkl" else BACKEND_NATIVE
    except RuntimeError:
        backend = UNAVAILABLE
    atomic_store(answer, backend, RELEASE)
    return backend


cdef int backend_resolve(int backend) noexcept nogil:
    cdef int* answer = &mkl
    cdef int chosen = core.default_backend()
    if backend == BACKEND_DEFAULT:
        if chosen != core.AUTOMATIC:
            return BACKEND_MKL if chosen == core.MKL else BACKEND_NATIVE
        answer = &automatic
    elif backend != BACKEND_MKL:
        return backend if backend == BACKEND_NATIVE else UNAVAILABLE
    if atomic_load(answer, ACQUIRE) == NOT_ASKED:
        ask_python(answer)
    return max(answer[0], <int>UNAVAILABLE)  # still NOT_ASKED if the loading was interrupted


cdef int find(core.Backend* found, int backend, Size itemsize) noexcept nogil:
    if not BACKEND_DEFAULT <= backend <= BACKEND_NATIVE:
        return STATUS_BAD_ARGUMENT
    backend = backend_resolve(backend)
    if backend == UNAVAILABLE:
        return STATUS_NO_MKL
    found[0] = core.find_backend(core.MKL if backend == BACKEND_MKL else core.NATIVE, itemsize, core.FULL)
    return STATUS_OK


# Settled while the GIL is at hand, so that a thread which only uses the default never waits for it.
backend_resolve(BACKEND_DEFAULT)


# ---- Packed weights ----

# What a Weight* points to. Cython does not let a struct hold another of the same name.
cdef struct Held:
    packing.Weight packed
    int backwards  # the order of the last product; it changes no result

cdef enum:
    TURNING_BYTES = 256 * 1024  # a smaller weight stays in cache whichever way it is walked


cdef Weight* pack(const void* b, Size k, Size m, Size ldb, bint transpose, int backend, Size itemsize) noexcept nogil:
    cdef Extent source = matrix(b, m if transpose else k, k if transpose else m, ldb, itemsize)
    cdef core.Backend found
    cdef Team team
    if check(source) or find(&found, backend, itemsize):
        return NULL
    cdef Held* w = <Held*>calloc(1, sizeof(Held))
    if not w:
        return NULL
    team_begin(&team, 16.0 * k * m, 0)
    if not packing.pack_weight(&w.packed, found, rows_in(source), transpose != 0, k, m, 1, &team):
        free(w)
        w = NULL
    team_end(&team)
    return <Weight*>w


cdef Weight* weight_pack_f32(const float* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil:
    return pack(b, k, m, ldb, transpose, backend, 4)


cdef Weight* weight_pack_f64(const double* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil:
    return pack(b, k, m, ldb, transpose, backend, 8)


cdef int matmul(Held* w, const void* a, Size rows, Size lda, void* c, Size ldc, bint accumulate,
                Size itemsize) noexcept nogil:
    if not w:
        return STATUS_NULL_POINTER
    cdef const packing.Weight* weight = &w.packed
    if weight.backend.kernels.itemsize != itemsize:
        return STATUS_WRONG_DTYPE
    cdef Extent left = matrix(a, rows, weight.k, lda, itemsize), out = matrix(c, rows, weight.units, ldc, itemsize)
    cdef int status = check(left) or check(out)
    if status:
        return status
    if overlap(left, out):
        return STATUS_OVERLAP
    cdef packing.Multiply product = packing.Multiply(
        weight, rows, rows_in(left), rows_in(out), NULL, accumulate != 0, False, NULL, NULL, NULL)
    # Alternate calls walk the weight in opposite orders, and so begin with what the cache still holds.
    if weight.k * weight.units * itemsize >= TURNING_BYTES:
        product.backwards = not atomic_load(&w.backwards, RELAXED)
        atomic_store(&w.backwards, product.backwards, RELAXED)
    cdef Team team
    team_begin(&team, packing.multiply_work(weight, rows), 0)
    packing.multiply(&team, &product)
    team_end(&team)
    return STATUS_OK


cdef int weight_matmul_f32(const Weight* w, const float* a, Py_ssize_t rows, Py_ssize_t lda,
                           float* c, Py_ssize_t ldc, bint accumulate) noexcept nogil:
    return matmul(<Held*>w, a, rows, lda, c, ldc, accumulate, 4)


cdef int weight_matmul_f64(const Weight* w, const double* a, Py_ssize_t rows, Py_ssize_t lda,
                           double* c, Py_ssize_t ldc, bint accumulate) noexcept nogil:
    return matmul(<Held*>w, a, rows, lda, c, ldc, accumulate, 8)


cdef void weight_free(Weight* w) noexcept nogil:
    if w:
        packing.free_weight(&(<Held*>w).packed)
        free(w)


# ---- Streams ----

cdef struct Stream:
    PyObject* stepper  # owns the stack, the state and the weights
    Stack* stack
    Size cells
    char* spare_input  # room for one step's x; NULL if the time loop copies x itself, as it does to project it
    int busy


cdef Stream* stream_new(object layer, Py_ssize_t batch) except NULL:
    if not isinstance(layer, Recurrent):
        raise TypeError(f"layer must be an mklpack RNN, LSTM or GRU, got {type(layer).__name__}")
    cdef Stepper stepper = Recurrent.stream(layer, batch)._stepper
    cdef Stack* stack = &stepper.stack
    cdef bint projects = stack.lanes[0].sweep.input != NULL
    cdef Size cells = 0 if stepper.c is None else stepper.c.shape[2]
    cdef Stream* s = <Stream*>malloc(sizeof(Stream) + (0 if projects else batch * stack.inputs * stack.itemsize))
    if not s:
        raise MemoryError(f"no memory for a stream of {batch} sequences")
    Py_INCREF(stepper)
    s[0] = Stream(<PyObject*>stepper, stack, cells, NULL, False)
    if not projects:
        s.spare_input = <char*>(s + 1)
    return s


cdef void let_go(PyObject* owner) noexcept with gil:
    Py_XDECREF(owner)


cdef void stream_free(Stream* s) noexcept nogil:
    if s and Py_IsInitialized():  # a C++ destructor may come after the interpreter has gone
        let_go(s.stepper)
    free(s)


cdef int stream_shape(const Stream* s, Py_ssize_t* layers, Py_ssize_t* batch, Py_ssize_t* inputs,
                      Py_ssize_t* outputs, Py_ssize_t* cells) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    cdef (Py_ssize_t*)[5] results = [layers, batch, inputs, outputs, cells]
    cdef Py_ssize_t[5] sizes = [s.stack.layers, s.stack.batch, s.stack.inputs, s.stack.outputs, s.cells]
    cdef int i
    for i in range(5):
        if results[i]:
            results[i][0] = sizes[i]
    return STATUS_OK


cdef inline int check_stream(const Stream* s, Size itemsize) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return STATUS_OK if s.stack.itemsize == itemsize else STATUS_WRONG_DTYPE


cdef inline int enter(const Stream* s) noexcept nogil:
    """Marks the stream as in use. This is no lock: a second thread is turned away, and never waits."""
    return STATUS_BUSY if atomic_exchange(<int*>&s.busy, 1, ACQUIRE) else STATUS_OK


cdef inline int leave(const Stream* s) noexcept nogil:
    atomic_store(<int*>&s.busy, 0, RELEASE)
    return STATUS_OK


cdef int run(Stream* s, const void* x, Size steps, Size ldx, void* y, Size ldy, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    if status:
        return status
    cdef Stack* stack = s.stack
    cdef Size row, rows = volume(steps, stack.batch, 1), width = stack.inputs * itemsize
    cdef Extent source = matrix(x, rows, stack.inputs, ldx, itemsize), out = matrix(y, rows, stack.outputs, ldy, itemsize)
    status = check(source) or check(out)
    if status:
        return status
    if steps > 1 and overlap(source, out):
        return STATUS_OVERLAP
    if enter(s):
        return STATUS_BUSY
    if s.spare_input and overlap(source, out):
        for row in range(rows):
            memcpy(s.spare_input + row * width, below(rows_in(source), row, 0).data, width)
        source = matrix(s.spare_input, rows, stack.inputs, stack.inputs, itemsize)
    cdef Team team
    team_begin(&team, 0, FLUSH_SUBNORMALS)  # no work, so that the team is this thread alone
    advance(stack, &team, rows_in(source), rows_in(out), steps, NULL, stack.batch)
    team_end(&team)
    return leave(s)


cdef int stream_step_f32(Stream* s, const float* x, Py_ssize_t ldx, float* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, 1, ldx, y, ldy, 4)


cdef int stream_step_f64(Stream* s, const double* x, Py_ssize_t ldx, double* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, 1, ldx, y, ldy, 8)


cdef int stream_run_f32(Stream* s, const float* x, Py_ssize_t steps, Py_ssize_t ldx,
                        float* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, steps, ldx, y, ldy, 4)


cdef int stream_run_f64(Stream* s, const double* x, Py_ssize_t steps, Py_ssize_t ldx,
                        double* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, steps, ldx, y, ldy, 8)


cdef int reset(Stream* s, Size row, Size rows) noexcept nogil:
    cdef Rows h, c
    cdef Size layer
    if enter(s):
        return STATUS_BUSY
    for layer in range(s.stack.layers):
        h, c = s.stack.lanes[layer].h, s.stack.lanes[layer].c
        memset(below(h, row, 0).data, 0, rows * h.stride)
        if s.cells:
            memset(below(c, row, 0).data, 0, rows * c.stride)
    return leave(s)


cdef int stream_reset(Stream* s) noexcept nogil:
    return reset(s, 0, s.stack.batch) if s else STATUS_NULL_POINTER


cdef int stream_reset_row(Stream* s, Py_ssize_t row) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return reset(s, row, 1) if 0 <= row < s.stack.batch else STATUS_BAD_ARGUMENT


cdef inline void exchange(Rows ours, Extent theirs, bint store) noexcept nogil:
    # The layers' states lie end to end, so the first layer's rows lead to all of them.
    if store:
        memcpy(ours.data, theirs.data, theirs.columns * theirs.itemsize)
    else:
        memcpy(<void*>theirs.data, ours.data, theirs.columns * theirs.itemsize)


cdef int move_state(const Stream* s, const void* h, const void* c, bint store, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    if status:
        return status
    if not h or (s.cells and not c):
        return STATUS_NULL_POINTER
    cdef Size rows = s.stack.layers * s.stack.batch
    cdef Extent outputs = vector(h, rows * s.stack.outputs, itemsize), cells = vector(c, rows * s.cells, itemsize)
    if not store and overlap(outputs, cells):
        return STATUS_OVERLAP
    if enter(s):
        return STATUS_BUSY
    exchange(s.stack.lanes[0].h, outputs, store)
    if s.cells:
        exchange(s.stack.lanes[0].c, cells, store)
    return leave(s)


cdef int stream_get_state_f32(const Stream* s, float* h, float* c) noexcept nogil:
    return move_state(s, h, c, False, 4)


cdef int stream_get_state_f64(const Stream* s, double* h, double* c) noexcept nogil:
    return move_state(s, h, c, False, 8)


cdef int stream_set_state_f32(Stream* s, const float* h, const float* c) noexcept nogil:
    return move_state(s, h, c, True, 4)


cdef int stream_set_state_f64(Stream* s, const double* h, const double* c) noexcept nogil:
    return move_state(s, h, c, True, 8)


# ---- Activations ----

cdef int check_elementwise(const void* x, const void* dy, void* out, Size count, Size itemsize) noexcept nogil:
    """dy is NULL going forward."""
    cdef Extent result = vector(out, count, itemsize)
    cdef int status = check(vector(x, count, itemsize)) or check(result)
    if status:
        return status
    if (x != out and overlap(vector(x, count, itemsize), result)
            or dy != out and overlap(vector(dy, count, itemsize), result)):
        return STATUS_OVERLAP
    return STATUS_OK


cdef int activate(int kind, double alpha, double beta, const void* x, const void* dy, void* out, Size count,
                  int backend, Size itemsize) noexcept nogil:
    if not (ACTIVATION_IDENTITY <= kind <= ACTIVATION_GELU_TANH and isfinite(alpha) and isfinite(beta)):
        return STATUS_BAD_ARGUMENT
    cdef Activation f = Activation(kind, alpha, beta)  # the kernels number the kinds in the same way
    cdef core.Backend found
    cdef int status = check_elementwise(x, dy, out, count, itemsize) or find(&found, backend, itemsize)
    if not status:
        elementwise.activate(&found, &f, x, dy, out, count)
    return status


cdef int activation_f32(int kind, double alpha, double beta, const float* x, float* y, Py_ssize_t count,
                        int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, NULL, y, count, backend, 4)


cdef int activation_f64(int kind, double alpha, double beta, const double* x, double* y, Py_ssize_t count,
                        int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, NULL, y, count, backend, 8)


cdef int activation_backward_f32(int kind, double alpha, double beta, const float* x, const float* dy, float* dx,
                                 Py_ssize_t count, int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, dy, dx, count, backend, 4) if dy else STATUS_NULL_POINTER


cdef int activation_backward_f64(int kind, double alpha, double beta, const double* x, const double* dy, double* dx,
                                 Py_ssize_t count, int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, dy, dx, count, backend, 8) if dy else STATUS_NULL_POINTER


cdef int softmax(const void* x, const void* dy, void* out, Size outer, Size length, Size inner, bint logarithm,
                 int backend, Size itemsize) noexcept nogil:
    cdef core.Backend found
    cdef int status = (check_elementwise(x, dy, out, volume(outer, length, inner), itemsize)
                       or find(&found, backend, itemsize))
    if status:
        return status
    return STATUS_NO_MEMORY if elementwise.softmax(&found, logarithm != 0, x, dy, out, outer, length, inner) else STATUS_OK


cdef int softmax_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t length, Py_ssize_t inner,
                     bint logarithm, int backend) noexcept nogil:
    return softmax(x, NULL, y, outer, length, inner, logarithm, backend, 4)


cdef int softmax_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t length, Py_ssize_t inner,
                     bint logarithm, int backend) noexcept nogil:
    return softmax(x, NULL, y, outer, length, inner, logarithm, backend, 8)


cdef int softmax_backward_f32(const float* x, const float* dy, float* dx, Py_ssize_t outer, Py_ssize_t length,
                              Py_ssize_t inner, bint logarithm, int backend) noexcept nogil:
    return softmax(x, dy, dx, outer, length, inner, logarithm, backend, 4) if dy else STATUS_NULL_POINTER


cdef int softmax_backward_f64(const double* x, const double* dy, double* dx, Py_ssize_t outer, Py_ssize_t length,
                              Py_ssize_t inner, bint logarithm, int backend) noexcept nogil:
    return softmax(x, dy, dx, outer, length, inner, logarithm, backend, 8) if dy else STATUS_NULL_POINTER


# ---- Batch norm ----

cdef inline norm.Norm describe(Size outer, Size channels, Size inner, const void* weight, const void* bias,
                               const double* mean, const double* var, double eps, bint batch_statistics) noexcept nogil:
    return norm.Norm(NULL, outer, channels, inner, eps, weight, bias, Activation(ACT_IDENTITY, 0, 0),
                     <double*>mean, <double*>var, batch_statistics != 0)


cdef int check_norm(const norm.Norm* n, Extent x) noexcept nogil:
    cdef int status = check(x) or check(vector(n.mean, n.channels, 8)) or check(vector(n.var, n.channels, 8))
    if status:
        return status
    if n.batch_statistics and n.outer == 1 and n.inner == 1:
        return STATUS_BAD_SIZE
    return STATUS_OK if isfinite(n.eps) and n.eps >= 0 else STATUS_BAD_ARGUMENT


cdef int normalize(norm.Norm n, const void* x, void* y, int backend, Size itemsize) noexcept nogil:
    cdef Size count = volume(n.outer, n.channels, n.inner)
    cdef core.Backend found
    cdef int status = (check_norm(&n, vector(x, count, itemsize)) or check(vector(y, count, itemsize))
                       or find(&found, backend, itemsize))
    if status:
        return status
    cdef Extent[6] arrays = [
        vector(y, count, itemsize), vector(n.mean, n.channels, 8), vector(n.var, n.channels, 8),
        vector(x, 0 if x == y else count, itemsize), vector(n.weight, n.channels, itemsize),
        vector(n.bias, n.channels, itemsize),
    ]
    if clashes(arrays, 6, 3 if n.batch_statistics else 1):
        return STATUS_OVERLAP
    n.backend = &found
    return STATUS_NO_MEMORY if n.channels and norm.norm_forward(&n, x, y, NULL) else STATUS_OK


cdef int batch_norm_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                        const float* weight, const float* bias, const double* mean, const double* var,
                        double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, False), x, y, backend, 4)


cdef int batch_norm_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                        const double* weight, const double* bias, const double* mean, const double* var,
                        double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, False), x, y, backend, 8)


cdef int batch_norm_forward_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                                const float* weight, const float* bias, double* mean, double* var,
                                double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, True), x, y, backend, 4)


cdef int batch_norm_forward_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                                const double* weight, const double* bias, double* mean, double* var,
                                double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, True), x, y, backend, 8)


cdef int norm_gradients(norm.Norm n, const void* x, const void* dy, void* dx, void* dweight, void* dbias, int backend,
                        Size itemsize) noexcept nogil:
    cdef Size count = volume(n.outer, n.channels, n.inner)
    cdef core.Backend found
    cdef int status = (check_norm(&n, vector(x, count, itemsize)) or check(vector(dy, count, itemsize))
                       or find(&found, backend, itemsize))
    if status:
        return status
    cdef Extent[8] arrays = [
        vector(dx, count, itemsize), vector(dweight, n.channels, itemsize), vector(dbias, n.channels, itemsize),
        vector(x, count, itemsize), vector(dy, count, itemsize), vector(n.weight, n.channels, itemsize),
        vector(n.mean, n.channels, 8), vector(n.var, n.channels, 8),
    ]
    if clashes(arrays, 8, 3):
        return STATUS_OVERLAP
    n.backend = &found
    return STATUS_NO_MEMORY if n.channels and norm.norm_backward(&n, x, dy, dx, dweight, dbias) else STATUS_OK


cdef int batch_norm_backward_f32(const float* x, const float* dy, float* dx, Py_ssize_t outer, Py_ssize_t channels,
                                 Py_ssize_t inner, const float* weight, float* dweight, float* dbias,
                                 const double* mean, const double* var, double eps, bint batch_statistics,
                                 int backend) noexcept nogil:
    return norm_gradients(describe(outer, channels, inner, weight, NULL, mean, var, eps, batch_statistics),
                          x, dy, dx, dweight, dbias, backend, 4)


cdef int batch_norm_backward_f64(const double* x, const double* dy, double* dx, Py_ssize_t outer, Py_ssize_t channels,
                                 Py_ssize_t inner, const double* weight, double* dweight, double* dbias,
                                 const double* mean, const double* var, double eps, bint batch_statistics,
                                 int backend) noexcept nogil:
    return norm_gradients(describe(outer, channels, inner, weight, NULL, mean, var, eps, batch_statistics),
                          x, dy, dx, dweight, dbias, backend, 8)
