// The gradients of parameters: sums over many rows.
#pragma once

#include "_engine/rows.h"

constexpr Size column_unit = 16;  // threads share a sum's columns in multiples of this

// The outer product of columns [first, first + count) of `left`, which has `width`, with `right`, which has `inputs`.
struct Sum {
    Rows left;
    Size width, first, count;
    Rows right;
    Size inputs;
    char* out;   // contiguous
    char* bias;  // NULL, or for the sum of those columns by themselves
};

// In multiply-adds.
double work_of(const Sum* sums, Size count, Size rows);

// Works through the rows in blocks, so that sums which share a left side read it from memory once.
int sum_gradients(const Backend& backend, const Sum* sums, Size count, Size rows, bool accumulate, Team& team);

// out = totals, plus itself with `accumulate`.
void store_totals(const double* totals, Size count, Size itemsize, bool accumulate, char* out);
