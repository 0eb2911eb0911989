#include "_engine/operators/convolution/toom_cook.h"

namespace convolution {
namespace {

constexpr Size hop = toom_cook_outputs;  // from one row's steps to the next one's, and the taps in a segment
constexpr Size slab_bytes = slab_channels * sizeof(float);
constexpr Size most_dilation = 64;  // beyond which a block's steps outgrow the cache

// As a power of two, how much louder than an output's own window the frames that it is computed from may be.
constexpr int float_unevenness = 8, narrow_unevenness = 5;
constexpr int exponent_place = 23;
constexpr int loudest_peak = (127 + 90) << exponent_place;  // 2^90, which no transform brings near overflow

// The most inputs that share a scale in int16, by the taps of the transform. The fewer they are, the more levels each
// gets, which makes up for what the transform does to rounding errors: a layer's is about 3e-4.
constexpr Size most_part_inputs[] = {512, 256, 128, 96};

// The last segment may have a fifth tap, which costs one more point.
const ToomCookKernels& transform_for(const Backend& backend, Size taps) {
    const Size longest = taps <= toom_cook_most_taps ? taps : hop + (taps % hop == 1);
    return backend.kernels->convolution->toom_cook[longest - toom_cook_least_taps];
}

bool has_few_inputs(const Geometry& g) {
    return g.group_channels <= slab_channels && g.group_channels * g.step_frames < 2 * slab_channels;
}

}  // namespace

bool ToomCook::can_run(const Geometry& g) {
    // An ordinary convolution's taps are filled up with zeros to a multiple of the stride.
    if (g.item != sizeof(float) || (g.transposed && g.taps % g.stride)) return false;
    return g.taps / g.stride >= toom_cook_least_taps && g.dilation <= (g.stride == 1 ? most_dilation : 1);
}

ToomCook::ToomCook(const Geometry& geometry, const Backend& backend, const char* values, const Windows& windows)
    : Form(geometry, backend, values),
      windows_(windows),
      step_taps_(divide_up(g_.taps, g_.stride)),
      transform_(transform_for(backend, step_taps_)),
      segments_(1 + divide_up(step_taps_ - transform_.taps, hop)),
      joined_(has_few_inputs(g_) ? segments_ : 1),
      inputs_(joined_ * g_.group_channels * g_.step_frames) {
    points_ = transform_.points;
    granule_steps_ = hop * g_.dilation, granule_rows_ = g_.dilation;
    later_rows_ = (segments_ - joined_) * g_.dilation;
    best_rows_ = std::max<Size>(inputs_ <= 128 ? 48 : 96, 4 * segments_ * g_.dilation);
    if (narrow_) {
        parts_ = divide_up(inputs_, most_part_inputs[transform_.taps - toom_cook_least_taps]);
        narrow_ = backend.kernels->convolution->narrow_short_rows;
    }
    k_ = divide_up(inputs_, parts_);
    for (Size segment = 0; segment < segments_; ++segment)
        filters_ = std::max(filters_, filter_index(points_ - 1, segment) + 1);
    lay_out_chunks(filters_ * parts_);
}

Size ToomCook::taps_in(Size segment) const { return segment < segments_ - 1 ? hop : step_taps_ - segment * hop; }

// The weights at one point of one segment are a filter. This is -1 where all the weights would be zeros.
Size ToomCook::filter_index(Size point, Size segment) const {
    if (joined_ > 1) return point;
    if (point < points_ - 1) return point * segments_ + segment;
    return taps_in(segment) < transform_.taps ? -1 : point * segments_ + (transform_.taps == hop ? segment : 0);
}

Size ToomCook::first_input(Size segment) const { return joined_ > 1 ? segment * inputs_ / joined_ : 0; }

Size ToomCook::rows_for(const Job&, Size steps) const {
    return divide_up(steps, granule_steps_) * granule_rows_ + later_rows_;
}

// The frames of x that so many rows are made from.
Size ToomCook::frames_for(Size rows) const {
    return (rows * hop + ((joined_ - 1) * hop + transform_.taps - 1) * g_.dilation) * g_.step_frames;
}

// A strip, its transpose, and its peaks.
Size ToomCook::strip_bytes_for(Size, Size rows) const {
    return (2 * slab_channels + 1) * stride_for(frames_for(rows) * g_.step_outputs * g_.item);
}

// ---- Weights ----

// From a row for each of some units to `length` lines, each with a slab of units.
void ToomCook::turn_weights(Rows weights, Size units, Size length, char* lines) const {
    const Plain plain{weights, 1, length, 1, units, 0, units};
    backend.kernels->pack_plain(&plain, lines);
}

// For a slab of channels and a slab of units, returns a line for each channel and tap. `lines` is room for them.
char* ToomCook::read_values(Size group, Size unit, Size channel, char* lines) const {
    const Size units = std::min(slab_channels, g_.group_units - unit), later = g_.group_channels - channel;
    const Size channels = std::min(slab_channels, later), together = g_.transposed ? 1 : channels;
    const Size unit_bytes = (g_.transposed ? 1 : g_.group_channels) * g_.taps * g_.item;
    const Size channel_bytes = (g_.transposed ? g_.group_units : 1) * g_.taps * g_.item;
    char* values = const_cast<char*>(values_) + group * g_.group_weights() * g_.item + unit * unit_bytes;
    for (Size c = 0; c < channels; c += together) {
        const Rows rows{values + (channel + c) * channel_bytes, unit_bytes};
        // A transposed convolution's channels lie too far apart for the processor to foresee.
        constexpr Size ahead = 4;
        for (Size byte = 0; g_.transposed && c + ahead < later && byte < units * unit_bytes; byte += line_bytes)
            __builtin_prefetch(rows.data + ahead * channel_bytes + byte);
        turn_weights(rows, units, together * g_.taps, lines + c * g_.taps * slab_bytes);
    }
    return lines;
}

// The same from the pack of the windows. For an ordinary convolution, those very lines are in one of its panels.
char* ToomCook::read_packed(Size group, Size unit, Size channel, char* lines) const {
    const Size taps = g_.taps, panel_lines = g_.group_channels * (g_.transposed ? 1 : taps);
    const Size panel_bytes = Size(backend.kernels->format->packed_bytes(panel_lines, slab_channels));
    const Rows panels{windows_.kept_chunk(group, unit / chunk_units_), panel_bytes};
    const Size slab = unit % chunk_units_ / slab_channels;
    if (!g_.transposed) return row_at(panels, slab) + channel * taps * slab_bytes;

    // A channel's weights have a line in each of several panels. They are joined in the room after `lines`.
    const Size units = std::min(slab_channels, g_.group_units - unit);
    const Rows joined{lines + slab_channels * taps * slab_bytes, taps * g_.item};
    for (Size c = 0; c < std::min(slab_channels, g_.group_channels - channel); ++c) {
        for (Size i = 0; i < divide_up(units * taps, slab_channels); ++i) {
            const char* line = row_at(panels, slab * taps + i) + (channel + c) * slab_bytes;
            std::memcpy(joined.data + i * slab_bytes, line, slab_bytes);
        }
        turn_weights(joined, units, taps, lines + c * taps * slab_bytes);
    }
    return lines;
}

// Writes each filter as the native float32 format packs it: in panels of a slab of columns, with a line for each input.
// The order of the inputs is: segment if joined, slab of channels, phase, channel. That of the panels is: slab, phase.
void ToomCook::transform_weights(Size group, Size chunk, char* room, Rows filters) const {
    const Size taps = g_.taps, panel_bytes = Size(backend.kernels->format->packed_bytes(inputs_, slab_channels));
    // A transposed convolution meets its taps from last to first.
    const Size first_tap = g_.transposed ? taps - g_.stride : 0, apart = g_.transposed ? -g_.stride : g_.stride;
    const auto transform = [&](char* lines, Size phase, Size segment, Size channels, Size offset) {
        char* places[toom_cook_most_points];
        for (Size point = 0; point < points_; ++point) {
            const Size index = filter_index(point, segment);
            places[point] = index < 0 ? nullptr : row_at(filters, index) + offset + first_input(segment) * slab_bytes;
        }
        const Size present = std::min(taps_in(segment), divide_up(taps - phase, g_.stride) - segment * hop);
        const Rows from{lines + (first_tap + phase + segment * hop * apart) * slab_bytes, taps * slab_bytes};
        transform_.weights(from, apart * slab_bytes, present, channels, places);
    };

    for (Size unit = 0; unit < units_in(chunk); unit += slab_channels) {
        for (Size channel = 0; channel < g_.group_channels; channel += slab_channels) {
            const Size first_unit = chunk * chunk_units_ + unit;
            char* lines = values_ ? read_values(group, first_unit, channel, room)
                                  : read_packed(group, first_unit, channel, room);
            const Size channels = std::min(slab_channels, g_.group_channels - channel);
            for (Size phase = 0; phase < g_.stride; ++phase) {
                const Size panel = unit / slab_channels * g_.step_outputs + (g_.transposed ? phase : 0);
                const Size input = channel * g_.step_frames + (g_.transposed ? 0 : phase * channels);
                for (Size segment = 0; segment < segments_; ++segment)
                    transform(lines, phase, segment, channels, panel * panel_bytes + input * slab_bytes);
            }
        }
    }
}

bool ToomCook::pack_chunk(Size group, Size chunk, char* packed) const {
    const Kernels& kernels = *backend.kernels;
    const Block lines = new_block((slab_channels + 1) * g_.taps, slab_bytes);
    if (!lines) return false;
    if (backend.format == kernels.format) {
        transform_weights(group, chunk, lines.get(), {packed, matrix_of(chunk, packed, 1).packed - packed});
        return true;
    }

    // Other formats pack from a row for each column. The last part is filled up with zeros.
    const Size columns = columns_for(units_in(chunk)), stride = stride_for(parts_ * k_ * g_.item);
    const Size panel_bytes = Size(kernels.format->packed_bytes(inputs_, slab_channels));
    const Size filter_bytes = columns / slab_channels * panel_bytes;
    const Block panels = new_block(filters_, filter_bytes), memory = new_block(columns, stride);
    if (!panels || !memory) return false;
    const Rows rows{memory.get(), stride};
    copy_row(rows.data, nullptr, columns * stride);
    transform_weights(group, chunk, lines.get(), {panels.get(), filter_bytes});
    for (Size filter = 0; filter < filters_; ++filter) {
        for (Size column = 0; column < columns; column += slab_channels) {
            const Rows panel{panels.get() + filter * filter_bytes + column / slab_channels * panel_bytes, slab_bytes};
            kernels.transpose(panel, inputs_, slab_channels, submatrix(rows, column));
        }
        for (Size part = 0; part < parts_; ++part) {
            Matrix matrix = matrix_of(chunk, packed, filter * parts_ + part);
            matrix.plain = submatrix(rows, 0, part * k_ * g_.item), matrix.transposed = 1;
            if (!pack_blocks(matrix, Range(matrix.blocks, 0, 1))) return false;
        }
    }
    return true;
}

// ---- The three stages ----

// From one slab in each of some frames to one slab of inputs in each row of a piece, at each point.
void ToomCook::transform_inputs(Rows frames, Size segment, Size rows, Matrices operands, Size input) const {
    const Size step_bytes = g_.step_frames * frames.stride, apart = g_.dilation * step_bytes;
    for (Size row = 0; row < g_.dilation; ++row) {
        const Rows from{frames.data + segment * hop * apart + row * step_bytes, hop * apart};
        const Rows to{operands.at(0, row).data + (first_input(segment) + input) * g_.item,
                      g_.dilation * operands.first.stride};
        transform_.inputs(from, apart, rows / g_.dilation, to, operands.bytes);
    }
}

void ToomCook::gather(const Job& job, const Piece& piece, const Workspace& space) const {
    const Size rows = rows_for(job, piece.steps), frames = frames_for(rows), phases = g_.step_frames;
    const Matrices operands = space.operands.from(piece.row);
    const Rows strip{space.strips, stride_for(frames * g_.item)};
    const Rows lines{row_at(strip, slab_channels), slab_bytes};
    int* peaks = reinterpret_cast<int*>(row_at(strip, 2 * slab_channels));
    std::memset(peaks, 0, size_t(strip.stride));

    // A whole slab is written even for a part of one, so the inputs go in their order.
    for (Size channel = 0; channel < g_.group_channels; channel += slab_channels) {
        const Size channels = std::min(slab_channels, g_.group_channels - channel);
        const Size first_channel = piece.group * g_.group_channels + channel;
        job.read(piece.sequence, first_channel, channels, job.frame_of(piece.first), 1, frames, strip);
        job.kernels.raise_peaks(strip, channels, frames, peaks);
        if (g_.group_channels == 1) {  // the phases of a step lie side by side already
            for (Size segment = 0; segment < joined_; ++segment) {
                for (Size phase = 0; phase < phases; phase += slab_channels)
                    transform_inputs({strip.data + phase * g_.item, g_.item}, segment, rows, operands, phase);
            }
            continue;
        }
        const Plain plain{strip, 1, frames, 1, channels, 0, channels};
        backend.kernels->pack_plain(&plain, lines.data);
        for (Size segment = 0; segment < joined_; ++segment) {
            for (Size phase = 0; phase < phases; ++phase)
                transform_inputs(submatrix(lines, phase), segment, rows, operands, channel * phases + phase * channels);
        }
    }
    const Size spare_bytes = (parts_ * k_ - inputs_) * g_.item;
    for (Size point = 0; spare_bytes && point < points_; ++point) {
        for (Size row = 0; row < rows; ++row)
            copy_row(operands.at(point, row).data + inputs_ * g_.item, nullptr, spare_bytes);
    }
    mark_uneven(piece, peaks, frames, space.marks + piece.row);
}

void ToomCook::multiply(Size, Size chunk, char* packed, Size rows, Matrices operands, Matrices results) const {
    for (Size point = 0; point < points_; ++point) {
        bool begun = false;
        for (Size segment = 0; segment < segments_; segment += joined_) {
            const Size index = filter_index(point, segment);
            for (Size part = 0; index >= 0 && part < parts_; ++part, begun = true) {
                const Matrix matrix = matrix_of(chunk, packed, index * parts_ + part);
                const Rows a = operands.at(point * parts_ + part, segment * g_.dilation);
                multiply_blocks(matrix, {rows, a, results.at(point), nullptr, begun, false, true, nullptr, nullptr},
                                Range(matrix.blocks, 0, 1));
            }
        }
    }
}

void ToomCook::scatter(const Job& job, const Piece& piece, Size chunk, const Workspace& space) const {
    const Size granules = divide_up(piece.steps, granule_steps_), dilation = g_.dilation;
    const Size frames = granules * granule_steps_ * g_.step_outputs;
    const Rows strip{space.strips, stride_for(frames * g_.item)};
    char* lines = row_at(strip, slab_channels);

    const Size step_bytes = g_.step_outputs * slab_bytes, apart = dilation * step_bytes;
    for (Size unit = 0; unit < units_in(chunk); unit += slab_channels) {
        for (Size phase = 0; phase < g_.step_outputs; ++phase) {
            for (Size row = 0; row < dilation; ++row) {
                const Size column = unit * g_.step_outputs + phase * slab_channels;
                const Rows first = submatrix(space.results.first, piece.row + row, column * g_.item);
                transform_.outputs({first.data, dilation * first.stride}, space.results.bytes, granules,
                                   {lines + row * step_bytes + phase * slab_bytes, hop * apart}, apart);
            }
        }
        backend.kernels->transpose({lines, slab_bytes}, frames, slab_channels, strip);
        job.write(piece.sequence, piece.group * g_.group_units + chunk * chunk_units_ + unit,
                  std::min(slab_channels, units_in(chunk) - unit), piece.first, piece.steps, strip);
    }
}

// ---- Steps that differ in loudness ----

// Marks each granule that must be computed again. The answer depends on the granule's own frames alone.
void ToomCook::mark_uneven(const Piece& piece, int* peaks, Size frames, bool* marks) const {
    const int margin = (narrow_ ? narrow_unevenness : float_unevenness) << exponent_place;
    const auto uneven = [&](int quiet, int loud) { return loud > loudest_peak || loud - margin > quiet; };
    const Size dilation = g_.dilation, phases = g_.step_frames, steps = frames / phases;
    for (Size step = 0; phases > 1 && step < steps; ++step)
        peaks[step] = *std::max_element(peaks + step * phases, peaks + (step + 1) * phases);
    std::memset(marks, 0, size_t(divide_up(piece.steps, granule_steps_)));

    int least = peaks[0], most = peaks[0];
    for (Size step = 1; step < steps; ++step) least = std::min(least, peaks[step]), most = std::max(most, peaks[step]);
    if (!uneven(least, most)) return;

    const auto peak_of = [&](Size first, Size count) {
        int peak = 0;
        for (Size i = 0; i < count; ++i) peak = std::max(peak, peaks[first + i * dilation]);
        return peak;
    };
    for (Size granule = 0, start = 0; start < piece.steps; ++granule, start += granule_steps_) {
        for (Size first = start; first < std::min(start + dilation, piece.steps); ++first) {
            const int loud = peak_of(first, segments_ * hop + transform_.taps - 1);
            for (Size step = first; step < std::min(start + granule_steps_, piece.steps); step += dilation)
                marks[granule] |= uneven(peak_of(step, g_.taps / g_.stride), loud);
        }
    }
}

bool ToomCook::mend(const Job& job, const Piece& piece, Range chunks, const Workspace& space) const {
    const bool *marks = space.marks + piece.row, *end = marks + divide_up(piece.steps, granule_steps_);
    for (const bool* run = std::find(marks, end, true); run < end; run = std::find(run, end, true)) {
        const Size first = (run - marks) * granule_steps_;
        run = std::find(run, end, false);
        const Size steps = std::min((run - marks) * granule_steps_, piece.steps) - first;
        const Piece uneven{piece.sequence, piece.group, piece.first + first, steps, 0};
        if (!windows_.run_piece(job, uneven, chunks)) return false;
    }
    return true;
}

}  // namespace convolution
