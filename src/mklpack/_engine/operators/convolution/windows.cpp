#include "_engine/operators/convolution/windows.h"

namespace convolution {
namespace {

// The rows of a strip that are handled at once.
Size rows_that_fit(Size bytes_each) { return std::max(slab_channels, strip_bytes / bytes_each & -slab_channels); }

}  // namespace

Windows::Windows(const Geometry& geometry, const Backend& backend, const char* values, bool packs)
    : Form(geometry, backend, values), window_taps_(g_.transposed ? 1 : g_.taps) {
    const bool overlap = g_.dilation == 1 && g_.step_frames <= window_taps_;
    strips_ = overlap ? 1 : window_taps_;
    apart_ = overlap ? g_.step_frames : 1;
    k_ = g_.group_channels * window_taps_;
    best_rows_ = std::max(best_rows_, 4 * g_.earlier_frames);
    packs_ = packs;
    lay_out_chunks(1);
}

// A transposed convolution multiplies no padding.
Size Windows::rows_for(const Job& job, Size steps) const {
    return g_.transposed ? std::min(steps + g_.earlier_frames, job.call.length) : steps;
}

Size Windows::first_frame(const Job& job, const Piece& piece) const {
    const Size frame = job.frame_of(piece.first);
    return g_.transposed ? std::clamp(frame, Size(0), job.call.length - rows_for(job, piece.steps)) : frame;
}

Size Windows::strip_bytes_for(Size steps, Size rows) const {
    const Size read = strips_ * g_.strip_stride(frames_in_strip(rows));
    const Size written = stride_for(steps * g_.step_outputs * g_.item + line_bytes);
    return std::max(strip_bytes, slab_channels * std::max(read, written));
}

Matrix Windows::live_matrix(Size group, Size chunk) const {
    const Size unit_bytes = (g_.transposed ? g_.taps : k_) * g_.item;
    char* data = const_cast<char*>(values_) + group * g_.group_weights() * g_.item + chunk * chunk_units_ * unit_bytes;
    const Rows weights{data, g_.transposed ? g_.group_units * unit_bytes : unit_bytes};
    return plain_matrix(backend, weights, !g_.transposed, k_, columns_for(units_in(chunk)), 1);
}

bool Windows::pack_chunk(Size group, Size chunk, char* packed) const {
    const Matrix live = live_matrix(group, chunk);
    Matrix matrix = matrix_of(chunk, packed);
    matrix.plain = live.plain, matrix.transposed = live.transposed;
    return pack_blocks(matrix, Range(matrix.blocks, 0, 1));
}

void Windows::gather(const Job& job, const Piece& piece, const Workspace& space) const {
    const Size rows = rows_for(job, piece.steps), first = first_frame(job, piece), frames = frames_in_strip(rows);
    const Size item = g_.item, stride = g_.strip_stride(frames), most = rows_that_fit(strips_ * stride);
    for (Size channel = 0; channel < g_.group_channels; channel += most) {
        const Size channels = std::min(most, g_.group_channels - channel);
        for (Size tap = 0; tap < strips_; ++tap) {
            job.read(piece.sequence, piece.group * g_.group_channels + channel, channels, first + tap * g_.dilation,
                     g_.step_frames / apart_, frames, {space.strips + tap * channels * stride, stride});
        }
        const Taps taps{space.strips, stride, strips_ == 1 ? item : channels * stride, apart_ * item};
        job.kernels.windows(taps, channels, window_taps_, rows,
                            submatrix(space.operands.first, piece.row, channel * window_taps_ * item));
    }
}

void Windows::multiply(Size group, Size chunk, char* packed, Size rows, Matrices operands, Matrices results) const {
    const Matrix matrix = packed ? matrix_of(chunk, packed) : live_matrix(group, chunk);
    multiply_blocks(matrix, {rows, operands.first, results.first, nullptr, false, false, true, nullptr, nullptr},
                    Range(matrix.blocks, 0, 1));
}

void Windows::scatter(const Job& job, const Piece& piece, Size chunk, const Workspace& space) const {
    const Size first_unit = piece.group * g_.group_units + chunk * chunk_units_;
    if (!g_.transposed && piece.steps < backend.kernels->lanes) {
        const Rows y = job.y_at(piece.sequence, first_unit, piece.first);
        job.kernels.finish_frames(space.results.at(0, piece.row), piece.steps, units_in(chunk),
                                  job.finish_at(piece.sequence, first_unit, piece.first), y);
        return job.activate(job.call.activation, y, units_in(chunk), piece.steps);
    }
    const Rows strip{space.strips, stride_for(piece.steps * g_.step_outputs * g_.item + line_bytes)};
    const Size most = rows_that_fit(strip.stride);
    for (Size unit = 0; unit < units_in(chunk); unit += most) {
        const Size units = std::min(most, units_in(chunk) - unit);
        const Rows results = submatrix(space.results.first, piece.row, columns_for(unit) * g_.item);
        if (g_.transposed) {
            const Size first = first_frame(job, piece) - job.frame_of(piece.first) - g_.earlier_frames;
            job.kernels.overlap_add(results, rows_for(job, piece.steps), units, g_.taps, g_.stride, g_.dilation, first,
                                    piece.steps, strip);
        } else {
            backend.kernels->transpose(results, piece.steps, units, strip);
        }
        job.write(piece.sequence, first_unit + unit, units, piece.first, piece.steps, strip);
    }
}

}  // namespace convolution
