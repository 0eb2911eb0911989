# The C interface of the engine, for Cython. The headers document it.

from libc.stdint cimport uint64_t


cdef extern from "_engine/kernels/kernels.h" nogil:
    ctypedef Py_ssize_t Size "ptrdiff_t"

    ctypedef struct Rows:
        char* data
        Size stride

    enum:
        ACT_IDENTITY, ACT_RELU, ACT_TANH, ACT_SQRT, ACT_ABS, ACT_SIGMOID, ACT_SILU, ACT_SOFTPLUS
        ACT_LEAKY_RELU, ACT_ELU, ACT_HARD_SIGMOID, ACT_GELU, ACT_GELU_TANH

    ctypedef struct Activation:
        int kind
        double alpha, beta

    ctypedef void (*VectorMath)(int, const void*, void*, Size) noexcept nogil

    ctypedef struct Format
    ctypedef struct MklKernels

    ctypedef struct Kernels:
        Size itemsize

    ctypedef struct InstructionSet:
        const char* name
        int (*supported)() noexcept nogil
        double (*fma_peak)(Size) noexcept nogil


cdef extern from "_engine/system/blocks.h" nogil:
    enum:
        BLOCK_LARGE_BYTES
    void* mp_block_new(size_t, bint)
    size_t mp_block_bytes(const void*)
    void mp_block_free(void*)
    void mp_block_empty_cache()


cdef extern from "_engine/system/system.h" nogil:
    int mp_process_id()
    void mp_advise_huge_pages(void*, size_t)


cdef extern from "_engine/system/team.h" nogil:
    ctypedef int (*Poll)() noexcept nogil

    ctypedef struct Lender:
        void (*run)(void* context, int count, void (*work)(void*, size_t) noexcept nogil, void* argument) noexcept nogil
        void* context

    ctypedef struct Threads:
        int count
        const Lender* lender
        Poll poll

    void mp_team_allow_processor(int)


cdef extern from "_engine/engine.h" nogil:
    enum:
        MP_OK, MP_NO_MEMORY, MP_STOPPED
        MP_NATIVE, MP_MKL
        MP_FULL, MP_BFLOAT16, MP_INT8, MP_INT16, MP_PRECISIONS
        PARAMETER_COUNT

    ctypedef struct Backend:
        const Kernels* kernels
        const Format* format
        VectorMath math

    const InstructionSet* mp_instruction_sets()
    const InstructionSet* mp_instruction_set()
    void mp_set_instruction_set(const InstructionSet*)
    bint mp_has_mkl()
    void mp_install_mkl(const MklKernels**)
    Backend mp_backend(int which, Size itemsize, int precision)

    # weights/weights.h

    ctypedef struct Matrix:
        Backend backend
        Size k, units

    ctypedef struct WeightMatrix:
        Matrix matrix
        bint descending

    WeightMatrix mp_weight_matrix(Backend, Rows values, bint transposed, Size inputs, Size outputs)
    int mp_weight_matrix_pack(WeightMatrix*, const Threads*)
    size_t mp_weight_matrix_bytes(const WeightMatrix*)
    void mp_weight_matrix_free(WeightMatrix*)

    # operators/dense/dense.h

    ctypedef struct DenseCall:
        Size rows
        Rows x, y, z
        const void* bias
        Activation activation
        bint accumulate

    ctypedef struct DenseGradients:
        Size rows
        Rows x, z, dy, dx
        Activation activation
        void* dweight
        void* dbias

    int mp_dense_forward(const WeightMatrix*, const DenseCall*, const Threads*)
    int mp_dense_backward(const WeightMatrix*, const DenseGradients*, const Threads*)

    # operators/norm/norm.h

    ctypedef struct NormDescription:
        Backend backend
        Size outer, channels, inner
        double eps
        const void* weight
        const void* bias
        Activation activation

    ctypedef struct NormStatistics:
        double* mean
        double* var
        bint of_batch

    int mp_batch_norm_forward(const NormDescription*, const NormStatistics*, const void* x, void* y, void* copy,
                              const Threads*)
    int mp_batch_norm_backward(const NormDescription*, const NormStatistics*, const void* x, const void* dy, void* dx,
                               void* dweight, void* dbias, const Threads*)
    void mp_batch_norm_read_running(const NormDescription*, const NormStatistics*, const void* mean, const void* var)
    void mp_batch_norm_update_running(const NormDescription*, const NormStatistics*, double momentum, bint unbiased,
                                      void* mean, void* var)
    int mp_instance_norm_forward(const NormDescription*, const void* x, void* y, const Threads*)

    # operators/pointwise/pointwise.h

    enum:
        SOFTMAX_PLAIN, SOFTMAX_LOGARITHM, SOFTMAX_FROM_OUTPUT

    ctypedef struct SoftmaxDescription:
        Size outer, length, inner
        int form

    int mp_activation_forward(const Backend*, const Activation*, const void* x, void* y, Size count, const Threads*)
    int mp_activation_forward_rows(const Backend*, const Activation*, Rows x, Rows y, Size rows, Size length,
                                   const Threads*)
    int mp_activation_backward(const Backend*, const Activation*, const void* x, const void* y, const void* dy,
                               void* dx, Size count, const Threads*)
    int mp_softmax(const Backend*, const SoftmaxDescription*, const void* x, const void* dy, void* out, const Threads*)

    # rules/rules.h

    enum:
        MP_RECURRENT, MP_DENSE, MP_CONVOLUTION, MP_NORM, MP_POINTWISE, MP_POOLING
        MP_PYTORCH, MP_ONNX_RUNTIME

    ctypedef struct ConvolutionDescription:
        Size channels, units, taps, stride, dilation, groups
        bint transposed

    ctypedef struct PrecisionQuestion:
        int kind, asked
        Size inputs, outputs
        bint raw, even_if_slower
        const ConvolutionDescription* convolution

    ctypedef struct PrecisionAnswer:
        int precision
        const char* reason

    ctypedef struct WorthQuestion:
        int host, kind, precision
        bint live, training, saves_more
        Size rows, inputs, outputs, taps, stride, dilation, groups
        bint transposed

    const char* mp_precision_name(int precision)
    PrecisionAnswer mp_choose_precision(const PrecisionQuestion*)
    const char* mp_reason_to_leave(const WorthQuestion*)
    bint mp_host_products_are_tuned()
    void mp_set_host_products_are_tuned(bint)

    # operators/recurrent/recurrent.h

    ctypedef struct RecurrentDescription:
        const char* kind
        Size inputs, hidden, projection, layers
        bint bidirectional, reverse, bias, peepholes, reset_first, layer_norm
        double clip
        Activation gate, candidate, output

    ctypedef struct Shape:
        Size rows, columns

    ctypedef struct Sizes:
        Size layers, directions, inputs, outputs, cells, itemsize

    ctypedef struct RecurrentStack
    ctypedef struct RecurrentWeights
    ctypedef struct RecurrentTape

    ctypedef struct Batch:
        Size count, steps
        const Size* lengths
        const Size* sequence_starts
        const Size* step_starts
        const Size* state_rows

    Size mp_first_bad_length(const Batch*)

    ctypedef struct Series:
        char* data
        Size step, sequence, direction

    ctypedef struct State:
        char* data
        Size sweep, sequence

    ctypedef struct RecurrentCall:
        Batch batch
        Series x, y, cells, resets
        State initial[2]
        State final[2]
        double dropout, recurrent_dropout
        uint64_t seed

    ctypedef struct RecurrentGradients:
        Series dy, dx
        State final[2]
        State initial[2]
        void** parameters

    ctypedef struct Outline:
        Size workers
        double longest
        size_t scratch_bytes

    RecurrentStack* mp_stack_new(const RecurrentDescription*, Backend, const Format* first_input)
    RecurrentStack* mp_stack_copy(const RecurrentStack*)
    void mp_stack_free(RecurrentStack*)
    Sizes mp_stack_sizes(const RecurrentStack*)
    Shape mp_stack_shape(const RecurrentStack*, Size layer, int parameter)
    RecurrentWeights* mp_weights_new(const RecurrentStack*, const void** arrays, bint pack, const Threads*)
    void mp_weights_free(RecurrentWeights*)
    int mp_recurrent_forward(const RecurrentWeights*, const RecurrentCall*, RecurrentTape**, void* scratch,
                             const Threads*)
    void mp_tape_free(RecurrentTape*)
    int mp_recurrent_backward(const RecurrentWeights*, const RecurrentTape*, const RecurrentGradients*, const Threads*)
    Outline mp_outline(const RecurrentStack*, Size count, Size steps, bint training, int threads, Size cache_bytes)

    # operators/recurrent/stream.h

    enum:
        MP_STREAM_ENTERED, MP_STREAM_BUSY, MP_STREAM_TORN

    ctypedef struct RecurrentStream:
        Sizes sizes
        Size count
        char* memory

    int mp_stream_open(RecurrentStream*, const RecurrentWeights*, Size count, bint real_time)
    void mp_stream_close(RecurrentStream*)
    int mp_stream_enter(RecurrentStream*, bint replaces_all)
    void mp_stream_leave(RecurrentStream*)
    int mp_stream_run(RecurrentStream*, const RecurrentWeights*, RecurrentCall*, const Threads*)
    void mp_stream_read(const RecurrentStream*, const Size* rows, Size count, void* h, void* c)
    void mp_stream_write(RecurrentStream*, const Size* rows, Size count, const void* h, const void* c)
    int mp_stream_select(RecurrentStream*, const Size* rows, Size count)


cdef inline Size divide_up(Size n, Size by) noexcept nogil:
    return (n + by - 1) // by


cdef inline Size round_up(Size n, Size to) noexcept nogil:
    return divide_up(n, to) * to


cdef inline Rows dense(const void* data, Size stride) noexcept nogil:
    return Rows(<char*>data, stride)


cdef inline Rows submatrix(Rows m, Size row, Size offset) noexcept nogil:
    """The part of a matrix that starts at `row`, `offset` bytes in."""
    return dense(m.data + row * m.stride + offset, m.stride)


cdef inline void start_forward(RecurrentCall* call, Size count, Size steps) noexcept nogil:
    """Sequences of one length, with no cells, resets or dropout. Clearing the whole struct would show in a step."""
    call.batch.count, call.batch.steps = count, steps
    call.batch.lengths = call.batch.sequence_starts = call.batch.step_starts = call.batch.state_rows = NULL
    call.cells.data = call.resets.data = NULL
    call.dropout = call.recurrent_dropout = call.seed = 0


cdef inline State state_at(const void* data, Size count, Size row_bytes) noexcept nogil:
    """Contiguous (sweeps, count, size)."""
    return State(<char*>data, count * row_bytes, row_bytes)
