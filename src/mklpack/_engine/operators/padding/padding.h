/* Lengthens each row of x at both ends, with values of its own. Part of engine.h. */
#pragma once

enum {
    MARGIN_REFLECT,   /* c b | a b c | b a: each margin is shorter than the row */
    MARGIN_REPLICATE  /* a a | a b c | c c */
};

typedef struct {
    int margin;
    ptrdiff_t itemsize, rows, length, left, right;
} PaddingDescription;

/* x is (rows, length), and y is (rows, left + length + right). */
int mp_padding_forward(const PaddingDescription* padding, Rows x, Rows y, const Threads* threads);
