/* Convolution along one axis, ordinary or transposed, for inference. It is a part of engine.h. */

/* `groups` divides `channels`, which are read, and `units`, which are written. Every size is at least 1. */
typedef struct {
    ptrdiff_t channels, units, taps, stride, dilation, groups;
    int transposed;
} ConvolutionDescription;

/* A convolution's weights, which any number of threads may share. Fill in all but `packs`, and they are live: each call
 * reads them afresh, in full precision, and nothing needs freeing. */
typedef struct {
    ConvolutionDescription description;
    int backend; /* MP_NATIVE or MP_MKL */
    ptrdiff_t itemsize;
    /* Contiguous, as PyTorch and ONNX have them: (units, channels / groups, taps), or if transposed (channels,
     * units / groups, taps). */
    const void* values;
    /* Weight norm, for live weights only: the Euclidean length that each values[i] is scaled to. Or NULL. */
    const void* gains;
    /* Packs in float32 hold the weights once, and for long sequences again in a form that is about twice as large.
     * Unless this is 0, only so many bytes of that are kept, and each call makes the rest. On MP_NATIVE that changes
     * no bit. */
    ptrdiff_t most_transformed_bytes;
    struct ConvolutionPacks* packs;
} ConvolutionWeights;

/* The precision that a layer computes in, at any length, if it is asked for this one. A wider one may be quicker. */
int mp_convolution_precision(const ConvolutionDescription* description, int asked);
/* Packs the values in that precision, for sequences of any length, and never reads them again. */
int mp_convolution_pack(ConvolutionWeights* weights, int precision, const Threads* threads);
void mp_convolution_free(ConvolutionWeights* weights);

/* An array (count, channels, frames). */
typedef struct {
    char* data;
    ptrdiff_t sequence, channel, frame;
} Signal;

/* What lies beyond the ends of x. A reflection is shorter than x, and a circular padding no longer. */
enum { MP_PAD_ZEROS, MP_PAD_REFLECT, MP_PAD_REPLICATE, MP_PAD_CIRCULAR };

/* y = activation(convolution(pad(input_activation(x))) + bias + addend). */
typedef struct {
    ptrdiff_t count, length, outputs; /* the sequences, and the frames of each in x and in y */
    /* The frames of padding in front of x; or if transposed, those cut from the front of y. `outputs` decides the same
     * for the other end. */
    ptrdiff_t before;
    int padding;      /* zeros, if transposed */
    Signal x;         /* with any strides */
    Signal y, addend; /* with contiguous frames. y overlaps nothing, and the addend may have NULL data. */
    const void* bias; /* (units), or NULL */
    Activation input_activation, activation;
} ConvolutionCall;

/* The frames of y, for x padded by `before` and `after`, or if transposed for y cut by them. It may be below 1. */
ptrdiff_t mp_convolution_outputs(const ConvolutionDescription* description, ptrdiff_t length, ptrdiff_t before,
                                 ptrdiff_t after);

/* Its scratch does not grow with the length. On MP_NATIVE a sequence gets the same bits in any batch, and on any count
 * of threads. */
int mp_convolution_forward(const ConvolutionWeights* weights, const ConvolutionCall* call, const Threads* threads);
