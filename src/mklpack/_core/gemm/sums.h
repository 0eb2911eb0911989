// The gradients of parameters: sums over many rows.
#pragma once

#include "_core/rows.h"

// Takes columns [first, first + count) of `left`, which has `width`.
struct Sum {
    int kind;  // a GradientKind
    Rows left;
    Size width, first, count;
    Rows right;  // outer: `inputs` wide. Otherwise NULL data, or `count` wide.
    Size inputs;
    char* out;           // contiguous
    const char* source;  // to copy: the `out` of an earlier sum of the same columns
};

// Works through the rows in blocks, so that sums which share a left side read it from memory once.
int add_up(const Backend& backend, const Sum* sums, Size count, Size rows, bool accumulate, Team& team);

double work_of(const Sum* sums, Size count, Size rows);
