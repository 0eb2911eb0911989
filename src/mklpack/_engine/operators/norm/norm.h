/* y = activation((x - mean) / sqrt(var + eps) * weight + bias), on contiguous arrays. Part of engine.h. */
#pragma once

typedef struct {
    Backend backend;
    ptrdiff_t outer, channels, inner; /* x's shape: all axes before the channels' as one, and all after as one */
    double eps;
    const void* weight; /* (channels), or NULL for ones */
    const void* bias;   /* (channels), or NULL for zeros */
    Activation activation;
} NormDescription;

/* ---- Batch norm: each channel has one mean and variance ---- */

typedef struct {
    double* mean; /* (channels) */
    double* var;  /* (channels), biased */
    int of_batch; /* the forward pass then writes them; otherwise they are only read */
} NormStatistics;

/* y may be x. copy, unless NULL, receives x. If memory ran out, nothing has been written. */
int mp_batch_norm_forward(const NormDescription* norm, const NormStatistics* statistics, const void* x, void* y,
                          void* copy, const Threads* threads);
/* The statistics are as the forward pass left them. dx may not overlap x or dy. Each result may be NULL. */
int mp_batch_norm_backward(const NormDescription* norm, const NormStatistics* statistics, const void* x, const void* dy,
                           void* dx, void* dweight, void* dbias, const Threads* threads);

/* Sets the statistics to running ones, which have the element type. */
void mp_batch_norm_read_running(const NormDescription* norm, const NormStatistics* statistics, const void* running_mean,
                                const void* running_var);
/* running += momentum (statistic - running). The batch must have at least two values for each channel. */
void mp_batch_norm_update_running(const NormDescription* norm, const NormStatistics* statistics, double momentum,
                                  int unbiased, void* running_mean, void* running_var);

/* ---- Instance norm: each channel of each of `outer` has its own mean and variance. y may be x. ---- */

int mp_instance_norm_forward(const NormDescription* norm, const void* x, void* y, const Threads* threads);
