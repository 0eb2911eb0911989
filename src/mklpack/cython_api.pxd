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
