// The form that suits any convolution: one product with the weights in their owner's order.
//
// For an ordinary convolution, a row holds the window of x that one output reads. For a transposed one, a row is one
// frame of x, and its results, one for each unit and tap, are added up where they overlap in y.
#pragma once

#include "_engine/operators/convolution/products.h"

namespace convolution {

class Windows final : public Form {
public:
    // Without `packs`, it multiplies straight from the values, which is the quickest way for a few rows.
    Windows(const Geometry& geometry, const Backend& backend, const char* values, bool packs);

private:
    Size columns_for(Size units) const override { return g_.transposed ? units * g_.taps : units; }
    Size rows_for(const Job& job, Size steps) const override;
    Size strip_bytes_for(Size steps, Size rows) const override;
    bool pack_chunk(Size group, Size chunk, char* packed) const override;
    void gather(const Job& job, const Piece& piece, const Workspace& space) const override;
    void multiply(Size group, Size chunk, char* packed, Size rows, Matrices operands, Matrices results) const override;
    void scatter(const Job& job, const Piece& piece, Size chunk, const Workspace& space) const override;

    Matrix live_matrix(Size group, Size chunk) const;
    Size first_frame(const Job& job, const Piece& piece) const;
    Size frames_in_strip(Size rows) const { return strips_ == 1 ? (rows - 1) * apart_ + window_taps_ : rows; }

    // Windows that overlap are cut from one strip, in which they are `apart_`. Otherwise each tap has a strip.
    Size window_taps_, strips_, apart_;
};

}  // namespace convolution
