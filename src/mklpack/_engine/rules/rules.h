/* The two decisions that every door must make alike. Part of engine.h.
 *
 * A door says only what it knows. A reason is a constant that completes "it is left, or kept wider, because". */
#pragma once

enum { MP_RECURRENT, MP_DENSE, MP_CONVOLUTION, MP_NORM, MP_POINTWISE, MP_POOLING };

/* ---- Which products are narrowed: precision.cpp ---- */

/* "float32", "bfloat16", "int8" or "int16"; NULL for any other number. */
const char* mp_precision_name(int precision);

typedef struct {
    int kind;                  /* MP_RECURRENT, MP_DENSE or MP_CONVOLUTION */
    int asked;                 /* a precision */
    ptrdiff_t inputs, outputs; /* the terms of one sum, and the sums that share them: of one group, and all its taps */
    int raw;                   /* its inputs are features of any size, not a layer's outputs */
    int even_if_slower;        /* the user asked for this very product, not for a model that has it */
    const ConvolutionDescription* convolution; /* or NULL */
} PrecisionQuestion;

typedef struct {
    int precision;
    const char* reason; /* NULL if that is the one asked for */
} PrecisionAnswer;

PrecisionAnswer mp_choose_precision(const PrecisionQuestion* question);

/* ---- Which calls are worth taking from another runtime: worth.cpp ---- */

enum { MP_PYTORCH, MP_ONNX_RUNTIME };

/* What does not apply, or is not known, is 0. */
typedef struct {
    int host, kind;
    int precision;             /* as mp_choose_precision answered */
    int live;                  /* the weights are not packed ahead */
    int training;              /* a backward pass follows */
    int saves_more;            /* taking it also saves the host another operator, or a copy of the weights */
    ptrdiff_t rows;            /* of a product; a convolution's input steps; the values of any other operator */
    ptrdiff_t inputs, outputs; /* channels, of all groups */
    ptrdiff_t taps, stride, dilation, groups;
    int transposed; /* a convolution */
} WorthQuestion;

/* NULL if the call is worth taking. */
const char* mp_reason_to_leave(const WorthQuestion* question);

/* Whether PyTorch's products run near this processor's peak, as MKL's do on Intel. A benchmark that makes MKL load its
 * Intel kernels on another processor says so. */
int mp_host_products_are_tuned(void);
void mp_set_host_products_are_tuned(int tuned);
