/* The loss -log(softmax(row)[target]) of each row of scores. Part of engine.h. */
#pragma once

typedef struct {
    ptrdiff_t rows, classes;
    const int64_t* targets; /* (rows): each a class, or `ignored` for a loss of 0 */
    int64_t ignored;
} CrossEntropyDescription;

/* From scores (rows, classes), it writes losses (rows), and the logarithm of the softmax unless that has NULL data. */
int mp_cross_entropy_forward(const Backend* backend, const CrossEntropyDescription* loss, Rows scores, void* losses,
                             Rows log_softmax, const Threads* threads);
/* dscores (rows, classes) from dlosses (rows). */
int mp_cross_entropy_backward(const Backend* backend, const CrossEntropyDescription* loss, Rows log_softmax,
                              const void* dlosses, Rows dscores, const Threads* threads);
