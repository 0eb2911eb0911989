# mklpack for other Cython extensions; docs/cython.md is the manual.
#
# Consumers compare these signatures as text when they are imported, and have the constants compiled in. So nothing
# here may ever change; it may only be added to. There is no `cdef extern` and no `cdef class`, so that a consumer
# includes and links nothing.
#
# Matrices are row-major, and a stride (`ld...`) counts elements. An `int` result is a status. A call that fails
# writes nothing.

cdef enum:
    STATUS_OK = 0
    STATUS_NULL_POINTER = 1
    STATUS_BAD_SIZE = 2
    STATUS_BAD_STRIDE = 3
    STATUS_WRONG_DTYPE = 4
    STATUS_BAD_ARGUMENT = 5
    STATUS_OVERLAP = 6
    STATUS_BUSY = 7
    STATUS_NO_MKL = 8
    STATUS_NO_MEMORY = 9

cdef enum:
    BACKEND_DEFAULT = 0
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

# A static string, for any number.
cdef const char* status_message(int status) noexcept nogil

# BACKEND_MKL or BACKEND_NATIVE, or -1 for a backend that cannot be had. The first call to need MKL, of this or any
# other function, takes the GIL to load it.
cdef int backend_resolve(int backend) noexcept nogil


# ---- Packed weights ----

# b is (k, m), or (m, k) with transpose. It is copied. Failure is NULL.
cdef Weight* weight_pack_f32(const float* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil
cdef Weight* weight_pack_f64(const double* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil

# c (rows, m) = a (rows, k) @ w, or with accumulate c += a @ w. Any number of threads may share w.
cdef int weight_matmul_f32(const Weight* w, const float* a, Py_ssize_t rows, Py_ssize_t lda,
                           float* c, Py_ssize_t ldc, bint accumulate) noexcept nogil
cdef int weight_matmul_f64(const Weight* w, const double* a, Py_ssize_t rows, Py_ssize_t lda,
                           double* c, Py_ssize_t ldc, bint accumulate) noexcept nogil

cdef void weight_free(Weight* w) noexcept nogil


# ---- Streams ----
# Between stream_new and stream_free, everything runs on the calling thread and, on `native`, never allocates or locks.

# Starts from zeros, and keeps the weights that the RNN, LSTM or GRU has now. Needs the GIL.
cdef Stream* stream_new(object layer, Py_ssize_t batch) except NULL

# Any of the results may be NULL. cells is 0 unless the layer is an LSTM.
cdef int stream_shape(const Stream* s, Py_ssize_t* layers, Py_ssize_t* batch, Py_ssize_t* inputs,
                      Py_ssize_t* outputs, Py_ssize_t* cells) noexcept nogil

# x is (batch, inputs) and y is (batch, outputs). They may overlap.
cdef int stream_step_f32(Stream* s, const float* x, Py_ssize_t ldx, float* y, Py_ssize_t ldy) noexcept nogil
cdef int stream_step_f64(Stream* s, const double* x, Py_ssize_t ldx, double* y, Py_ssize_t ldy) noexcept nogil

# x and y have steps * batch rows, time-major whatever the layer's batch_first.
cdef int stream_run_f32(Stream* s, const float* x, Py_ssize_t steps, Py_ssize_t ldx,
                        float* y, Py_ssize_t ldy) noexcept nogil
cdef int stream_run_f64(Stream* s, const double* x, Py_ssize_t steps, Py_ssize_t ldx,
                        double* y, Py_ssize_t ldy) noexcept nogil

# To zeros: every sequence, or one.
cdef int stream_reset(Stream* s) noexcept nogil
cdef int stream_reset_row(Stream* s, Py_ssize_t row) noexcept nogil

# h is contiguous (layers, batch, outputs), and c (layers, batch, cells). c is ignored unless the layer is an LSTM.
cdef int stream_get_state_f32(const Stream* s, float* h, float* c) noexcept nogil
cdef int stream_get_state_f64(const Stream* s, double* h, double* c) noexcept nogil
cdef int stream_set_state_f32(Stream* s, const float* h, const float* c) noexcept nogil
cdef int stream_set_state_f64(Stream* s, const double* h, const double* c) noexcept nogil

# Takes the GIL for a moment, to let go of the weights.
cdef void stream_free(Stream* s) noexcept nogil


# ---- Whole sequences, and training ----
# A Layer is an RNN, LSTM or GRU of any options, with weights of its own. Threads may share one, or a Tape.
# Here alone, STATUS_NO_MEMORY may leave results partly written.

# Starts from the weights that the Python layer has now. Needs the GIL.
cdef Layer* layer_new(object layer) except NULL
cdef void layer_free(Layer* layer) noexcept nogil

# Any of the results may be NULL. inputs, outputs and cells are the sizes of a row of x, h and c; `weights` counts the
# values of all the parameters.
cdef int layer_shape(const Layer* layer, Py_ssize_t* layers, Py_ssize_t* directions, Py_ssize_t* inputs,
                     Py_ssize_t* outputs, Py_ssize_t* cells, Py_ssize_t* weights) noexcept nogil

# All the parameters end to end, in the order of the state dict. Calls that have begun, and tapes, keep the old ones.
cdef int layer_get_weights_f32(const Layer* layer, float* weights) noexcept nogil
cdef int layer_get_weights_f64(const Layer* layer, double* weights) noexcept nogil
cdef int layer_set_weights_f32(Layer* layer, const float* weights) noexcept nogil
cdef int layer_set_weights_f64(Layer* layer, const double* weights) noexcept nogil

# x and y have steps * batch rows, time-major whatever the layer's batch_first; a row of y has directions * outputs.
# Each of these may be NULL: lengths (batch); resets, a byte for each row; and h and c, which are contiguous
# (layers * directions, batch, size), hold the initial state and receive the final one.
# With `tape`, which receives one, this is a training pass, and its dropout is drawn from `seed`.
cdef int layer_forward_f32(const Layer* layer, const float* x, Py_ssize_t steps, Py_ssize_t batch, Py_ssize_t ldx,
                           const Py_ssize_t* lengths, const unsigned char* resets, float* y, Py_ssize_t ldy,
                           float* h, float* c, unsigned long long seed, Tape** tape) noexcept nogil
cdef int layer_forward_f64(const Layer* layer, const double* x, Py_ssize_t steps, Py_ssize_t batch, Py_ssize_t ldx,
                           const Py_ssize_t* lengths, const unsigned char* resets, double* y, Py_ssize_t ldy,
                           double* h, double* c, unsigned long long seed, Tape** tape) noexcept nogil

# Each array is laid out as the one that it is the gradient of, and may be NULL. dh and dc hold the final state's
# gradient, and receive the initial one's. dweights is overwritten.
cdef int tape_backward_f32(const Tape* tape, const float* dy, Py_ssize_t lddy, float* dx, Py_ssize_t lddx,
                           float* dh, float* dc, float* dweights) noexcept nogil
cdef int tape_backward_f64(const Tape* tape, const double* dy, Py_ssize_t lddy, double* dx, Py_ssize_t lddx,
                           double* dh, double* dc, double* dweights) noexcept nogil

# A tape may outlive its layer.
cdef void tape_free(Tape* tape) noexcept nogil


# ---- Activations ----
# Arrays are contiguous. x is always the forward input, and the result may be x or dy.

# alpha and beta are those of leaky_relu, elu and hard_sigmoid; the other kinds ignore them.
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
# a NULL bias zeros. Statistics are float64 for both element types, and var is biased.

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
