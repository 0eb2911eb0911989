// The form for long sequences, which needs about half the multiplications of the plain sum.
//
// A stride becomes channels: an ordinary convolution has `stride` times the channels and a transposed one `stride`
// times the units, and both have taps / stride taps. Those are cut into segments of four. A row stands for four steps,
// `dilation` apart, and has an operand at each point of a Toom-Cook transform. A filter's next segment meets the
// operands of the next four steps, so those are made once, and each point's results are a sum over the segments.
//
// The four steps share their rounding errors, and any NaN or inf. So where they differ much in loudness, or are not
// finite, they are computed again as windows.
#pragma once

#include "_engine/operators/convolution/windows.h"

namespace convolution {

class ToomCook final : public Form {
public:
    static bool can_run(const Geometry& geometry);

    // The backend is either one in float32, or the native one in int16. Without values, it reads the weights from the
    // pack of `windows`, which must be native and in float32.
    ToomCook(const Geometry& geometry, const Backend& backend, const char* values, const Windows& windows);

private:
    Size columns_for(Size units) const override { return round_up(units, slab_channels) * g_.step_outputs; }
    Size rows_for(const Job& job, Size steps) const override;
    Size strip_bytes_for(Size steps, Size rows) const override;
    bool pack_chunk(Size group, Size chunk, char* packed) const override;
    void gather(const Job& job, const Piece& piece, const Workspace& space) const override;
    void multiply(Size group, Size chunk, char* packed, Size rows, Matrices operands, Matrices results) const override;
    void scatter(const Job& job, const Piece& piece, Size chunk, const Workspace& space) const override;
    bool mend(const Job& job, const Piece& piece, Range chunks, const Workspace& space) const override;

    Size taps_in(Size segment) const;
    Size filter_index(Size point, Size segment) const;
    Size first_input(Size segment) const;
    Size frames_for(Size rows) const;
    void turn_weights(Rows weights, Size units, Size length, char* lines) const;
    char* read_values(Size group, Size unit, Size channel, char* lines) const;
    char* read_packed(Size group, Size unit, Size channel, char* lines) const;
    void transform_weights(Size group, Size chunk, char* room, Rows filters) const;
    void transform_inputs(Rows frames, Size segment, Size rows, Matrices operands, Size input) const;
    void mark_uneven(const Piece& piece, int* peaks, Size frames, bool* marks) const;

    const Windows& windows_;
    const Size step_taps_;  // the taps of the convolution without a stride
    const ToomCookKernels& transform_;
    const Size segments_;
    // With few channels, a row holds the operands of all the segments, so that one product is long enough.
    const Size joined_;  // the segments in a row: one, or all
    const Size inputs_;  // the values in a row
    Size filters_ = 0;   // in a chunk
};

}  // namespace convolution
