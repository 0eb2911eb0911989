# mklpack for other Cython extensions; docs/cython.md is the manual.
#
# Consumers compare these signatures as text when they are imported, and have the constants compiled in. So nothing
# here may ever change; it may only be added to. There is no `cdef extern` and no `cdef class`, so that a consumer
# includes and links nothing.
#
# Matrices are row-major. The stride of a matrix is the count of elements from one row to the next, and is named after
# it: ldx is that of x. Arrays need only their element type's alignment. A backend is one of the BACKEND_ constants.
#
# An `int` result is a status. A call that fails writes nothing, and leaves a stream's state as it was. mklpack cannot
# tell that an array is shorter than its sizes say, or that a handle has been freed. Freeing NULL does nothing.

cdef enum:
    STATUS_OK = 0
    STATUS_NULL_POINTER = 1  # a handle or a required array is NULL, even an empty one
    STATUS_BAD_SIZE = 2  # a size is negative or impossibly large, or batch statistics have one value per channel
    STATUS_BAD_STRIDE = 3  # a stride is shorter than its row, or impossibly large
    STATUS_WRONG_DTYPE = 4  # an _f32 function got a float64 handle, or the reverse; a quantised layer is float32
    # A backend, an activation or its parameters, eps, a row or a length is out of range; or a quantised layer is asked
    # for a tape, or a reverse one for resets.
    STATUS_BAD_ARGUMENT = 5
    STATUS_OVERLAP = 6  # a result overlaps another array, where the function does not allow that
    # Another thread is using the stream, or was when this process was forked. In the child, stream_reset or
    # stream_set_state makes it usable again.
    STATUS_BUSY = 7
    STATUS_NO_MKL = 8  # BACKEND_MKL is not available; mklpack.info() says why
    STATUS_NO_MEMORY = 9

cdef enum:
    BACKEND_DEFAULT = 0  # follows mklpack.set_backend
    BACKEND_MKL = 1
    BACKEND_NATIVE = 2

cdef enum:
    ACTIVATION_IDENTITY = 0
    ACTIVATION_RELU = 1
    ACTIVATION_TANH = 2
    ACTIVATION_SQRT = 3
    ACTIVATION_ABS = 4
    ACTIVATION_SIGMOID = 5
    ACTIVATION_SILU = 6
    ACTIVATION_SOFTPLUS = 7
    ACTIVATION_LEAKY_RELU = 8
    ACTIVATION_ELU = 9
    ACTIVATION_HARD_SIGMOID = 10
    ACTIVATION_GELU = 11
    ACTIVATION_GELU_TANH = 12

cdef struct Weight
cdef struct Stream
cdef struct Layer

# Opaque too. Without a body, C would first meet it in a list of parameters, and take it for a new type in each.
cdef struct Tape:
    char opaque

# Describes a status, in a static string. Any number will do.
cdef const char* status_message(int status) noexcept nogil

# Gives BACKEND_MKL or BACKEND_NATIVE, or -1 for a backend that cannot be had. The first call to need MKL, of this or
# any other function, takes the GIL to load it. To have that over with, resolve BACKEND_MKL at import.
cdef int backend_resolve(int backend) noexcept nogil


# ---- Packed weights ----

# Packs a copy of b, which is (k, m), or (m, k) with transpose. Failure is NULL.
cdef Weight* weight_pack_f32(const float* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil
cdef Weight* weight_pack_f64(const double* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil

# c (rows, m) = a (rows, k) @ w, or with accumulate c += a @ w. Any number of threads may share w.
cdef int weight_matmul_f32(const Weight* w, const float* a, Py_ssize_t rows, Py_ssize_t lda,
                           float* c, Py_ssize_t ldc, bint accumulate) noexcept nogil
cdef int weight_matmul_f64(const Weight* w, const double* a, Py_ssize_t rows, Py_ssize_t lda,
                           double* c, Py_ssize_t ldc, bint accumulate) noexcept nogil

# Frees w.
cdef void weight_free(Weight* w) noexcept nogil


# ---- Streams ----
# Between stream_new and stream_free, everything runs on the calling thread and, on `native`, never allocates or locks.
# A stream s serves one thread at a time, which need not be the same one.

# A stream of `batch` sequences, which start from zeros. `layer` is an RNN, LSTM or GRU that runs forward in time,
# without initial_states, default_lengths or flip_output. Unlike a Python Stream, this one keeps the weights that the
# layer has now, whatever becomes of it. Needs the GIL, and raises.
cdef Stream* stream_new(object layer, Py_ssize_t batch) except NULL

# Gives the counts of layers and of sequences (batch), and the sizes of a row of x (inputs), h (outputs) and c (cells).
# Any of the results may be NULL. cells is 0 unless the layer is an LSTM.
cdef int stream_shape(const Stream* s, Py_ssize_t* layers, Py_ssize_t* batch, Py_ssize_t* inputs,
                      Py_ssize_t* outputs, Py_ssize_t* cells) noexcept nogil

# Advances by one step. x is (batch, inputs) and y is (batch, outputs). They may overlap.
cdef int stream_step_f32(Stream* s, const float* x, Py_ssize_t ldx, float* y, Py_ssize_t ldy) noexcept nogil
cdef int stream_step_f64(Stream* s, const double* x, Py_ssize_t ldx, double* y, Py_ssize_t ldy) noexcept nogil

# Advances by a chunk. x and y have steps * batch rows, time-major whatever the layer's batch_first.
cdef int stream_run_f32(Stream* s, const float* x, Py_ssize_t steps, Py_ssize_t ldx,
                        float* y, Py_ssize_t ldy) noexcept nogil
cdef int stream_run_f64(Stream* s, const double* x, Py_ssize_t steps, Py_ssize_t ldx,
                        double* y, Py_ssize_t ldy) noexcept nogil

# Zeroes the state of every sequence, or of the one in `row`.
cdef int stream_reset(Stream* s) noexcept nogil
cdef int stream_reset_row(Stream* s, Py_ssize_t row) noexcept nogil

# Copies the state out or in. h is contiguous (layers, batch, outputs), and c (layers, batch, cells). c is ignored
# unless the layer is an LSTM.
cdef int stream_get_state_f32(const Stream* s, float* h, float* c) noexcept nogil
cdef int stream_get_state_f64(const Stream* s, double* h, double* c) noexcept nogil
cdef int stream_set_state_f32(Stream* s, const float* h, const float* c) noexcept nogil
cdef int stream_set_state_f64(Stream* s, const double* h, const double* c) noexcept nogil

# Frees s. It takes the GIL for a moment, to let go of the weights.
cdef void stream_free(Stream* s) noexcept nogil


# ---- Whole sequences, and training ----
# A Layer is a copy of an RNN, LSTM or GRU, with weights of its own. Threads may share one, or a Tape.
# Here alone, STATUS_NO_MEMORY may leave results partly written.

# Copies a Python layer, which is never changed. It may have any options but initial_states, default_lengths and
# flip_output. Needs the GIL, and raises.
cdef Layer* layer_new(object layer) except NULL

# Frees the layer.
cdef void layer_free(Layer* layer) noexcept nogil

# Gives the counts of layers and directions. inputs, outputs and cells are the sizes of a row of x, h and c; `weights`
# counts the values of all the parameters. Any of the results may be NULL.
cdef int layer_shape(const Layer* layer, Py_ssize_t* layers, Py_ssize_t* directions, Py_ssize_t* inputs,
                     Py_ssize_t* outputs, Py_ssize_t* cells, Py_ssize_t* weights) noexcept nogil

# Copies the weights out, or in and packs them. They are all the parameters end to end, in the order of the state dict:
# cut them up for load_state_dict. Calls that have begun, and tapes, keep the old ones.
cdef int layer_get_weights_f32(const Layer* layer, float* weights) noexcept nogil
cdef int layer_get_weights_f64(const Layer* layer, double* weights) noexcept nogil
cdef int layer_set_weights_f32(Layer* layer, const float* weights) noexcept nogil
cdef int layer_set_weights_f64(Layer* layer, const double* weights) noexcept nogil

# Runs whole sequences.
# x and y have steps * batch rows, time-major whatever the layer's batch_first; a row of y has directions * outputs.
# Each of these may be NULL: lengths (batch); resets, a byte for each row; and h and c, which are contiguous
# (layers * directions, batch, size), hold the initial state and receive the final one.
# With `tape`, which receives one, this is a training pass, and its dropout is drawn from `seed`. Without, it is
# inference.
cdef int layer_forward_f32(const Layer* layer, const float* x, Py_ssize_t steps, Py_ssize_t batch, Py_ssize_t ldx,
                           const Py_ssize_t* lengths, const unsigned char* resets, float* y, Py_ssize_t ldy,
                           float* h, float* c, unsigned long long seed, Tape** tape) noexcept nogil
cdef int layer_forward_f64(const Layer* layer, const double* x, Py_ssize_t steps, Py_ssize_t batch, Py_ssize_t ldx,
                           const Py_ssize_t* lengths, const unsigned char* resets, double* y, Py_ssize_t ldy,
                           double* h, double* c, unsigned long long seed, Tape** tape) noexcept nogil

# From dy, computes dx and dweights for the pass that made the tape, any number of times. Each array is laid out as the
# one that it is the gradient of, and may be NULL. dh and dc hold the final state's gradient, and receive the initial
# one's. dweights is overwritten.
cdef int tape_backward_f32(const Tape* tape, const float* dy, Py_ssize_t lddy, float* dx, Py_ssize_t lddx,
                           float* dh, float* dc, float* dweights) noexcept nogil
cdef int tape_backward_f64(const Tape* tape, const double* dy, Py_ssize_t lddy, double* dx, Py_ssize_t lddx,
                           double* dh, double* dc, double* dweights) noexcept nogil

# Frees the tape, which may outlive its layer.
cdef void tape_free(Tape* tape) noexcept nogil


# ---- Activations ----
# Arrays are contiguous. x is always the forward input and y its output; dx and dy are their gradients. The result may
# be x or dy.

# Element-wise, on `count` values. kind is one of the ACTIVATION_ constants. alpha and beta are those of leaky_relu,
# elu and hard_sigmoid; the other kinds ignore them.
cdef int activation_f32(int kind, double alpha, double beta, const float* x, float* y, Py_ssize_t count,
                        int backend) noexcept nogil
cdef int activation_f64(int kind, double alpha, double beta, const double* x, double* y, Py_ssize_t count,
                        int backend) noexcept nogil
cdef int activation_backward_f32(int kind, double alpha, double beta, const float* x, const float* dy, float* dx,
                                 Py_ssize_t count, int backend) noexcept nogil
cdef int activation_backward_f64(int kind, double alpha, double beta, const double* x, const double* dy, double* dx,
                                 Py_ssize_t count, int backend) noexcept nogil

# Over the middle axis of (outer, length, inner). With logarithm, log_softmax.
cdef int softmax_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t length, Py_ssize_t inner,
                     bint logarithm, int backend) noexcept nogil
cdef int softmax_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t length, Py_ssize_t inner,
                     bint logarithm, int backend) noexcept nogil
cdef int softmax_backward_f32(const float* x, const float* dy, float* dx, Py_ssize_t outer, Py_ssize_t length,
                              Py_ssize_t inner, bint logarithm, int backend) noexcept nogil
cdef int softmax_backward_f64(const double* x, const double* dy, double* dx, Py_ssize_t outer, Py_ssize_t length,
                              Py_ssize_t inner, bint logarithm, int backend) noexcept nogil


# ---- Batch norm ----
# x, y, dy and dx are contiguous (outer, channels, inner); the other arrays are (channels). A NULL weight is ones, and
# a NULL bias zeros. mean and var are float64 for both element types. var is biased, and eps is added to it.

# Normalises by the given statistics. y may be x.
cdef int batch_norm_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                        const float* weight, const float* bias, const double* mean, const double* var,
                        double eps, int backend) noexcept nogil
cdef int batch_norm_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                        const double* weight, const double* bias, const double* mean, const double* var,
                        double eps, int backend) noexcept nogil

# Normalises by the batch's own statistics, and writes them to mean and var. y may be x.
cdef int batch_norm_forward_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                                const float* weight, const float* bias, double* mean, double* var,
                                double eps, int backend) noexcept nogil
cdef int batch_norm_forward_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                                const double* weight, const double* bias, double* mean, double* var,
                                double eps, int backend) noexcept nogil

# The gradients of batch_norm_forward if batch_statistics, else of batch_norm. dx, dweight and dbias may be NULL.
cdef int batch_norm_backward_f32(const float* x, const float* dy, float* dx, Py_ssize_t outer, Py_ssize_t channels,
                                 Py_ssize_t inner, const float* weight, float* dweight, float* dbias,
                                 const double* mean, const double* var, double eps, bint batch_statistics,
                                 int backend) noexcept nogil
cdef int batch_norm_backward_f64(const double* x, const double* dy, double* dx, Py_ssize_t outer, Py_ssize_t channels,
                                 Py_ssize_t inner, const double* weight, double* dweight, double* dbias,
                                 const double* mean, const double* var, double eps, bint batch_statistics,
                                 int backend) noexcept nogil
