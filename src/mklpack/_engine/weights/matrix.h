// Packing a Matrix, and multiplying by some of its blocks on one thread.
#pragma once

#include "_engine/rows.h"

// A live matrix, which multiplies straight from b in full precision: the quickest way for a few rows.
Matrix plain_matrix(Backend backend, Rows b, int transposed, Size k, Size units, Size gates);
// Packs it, in the backend's precision. b is not read after this.
int pack_matrix(Matrix* matrix, const Threads* threads);
void free_pack(Matrix* matrix);

inline Size itemsize_of(const Matrix& w) { return w.backend.kernels->itemsize; }
inline double values_in(const Matrix& w) { return double(w.k) * double(w.units) * double(w.gates); }

// The multiply-adds that take as long as packing one value.
constexpr double packing_work = 16;

// For a matrix that is packed into somebody else's memory: the bytes that `packed` must point to, and the packing.
Size lay_out(Matrix& w);
bool pack_blocks(const Matrix& w, Range blocks);

// Packs several matrices at once. On failure some may still need freeing.
int pack_matrices(Matrix* const* matrices, Size count, Team& team);

// Whether the next product should walk these weights from their end.
bool next_is_descending(const WeightMatrix& weights);

// Finds the matrix that takes the gradient of the outputs to that of the inputs. False if there is no memory.
bool matrix_for_backward(const WeightMatrix& weights, const Threads* threads, Matrix& found);

// The stride of the rows that this format multiplies, or 0 if it takes them as they are.
inline Size narrowed_stride(const Format* format, Size k) { return format->narrow ? format->narrow_stride(k) : 0; }

// The rows as the matrix's format takes them: a itself, or a copy in `narrowed`.
inline Rows narrow(const Matrix& w, Rows a, Size rows, Rows narrowed) {
    if (!w.backend.format->narrow) return a;
    w.backend.format->narrow(a, rows, w.k, narrowed);
    return narrowed;
}

// c = a times a matrix, plus c or a bias, and then `finish` on each tile while it is in cache.
struct Multiply {
    Size rows;
    Rows a, c;  // a has been narrowed
    const void* bias;
    bool accumulate, descending;
    bool padded;  // c and the bias may be used to the end of their last cache line
    Pointwise finish;
    const void* context;
};

void multiply_blocks(const Matrix& w, const Multiply& m, Range blocks);

// Whether a padded product of so many rows with the whole matrix is one call of its format's, which is then `product`
// but for its rows, a and direction.
bool is_one_product(const Matrix& w, Size rows, Rows c, Product& product);
