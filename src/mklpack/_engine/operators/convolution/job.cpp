#include "_engine/operators/convolution/job.h"

namespace convolution {

Geometry::Geometry(const ConvolutionDescription& description, Size itemsize)
    : ConvolutionDescription(description),
      item(itemsize),
      group_channels(channels / groups),
      group_units(units / groups),
      step_frames(transposed ? 1 : stride),
      step_outputs(transposed ? stride : 1) {
    if (taps == 1) dilation = 1;
    earlier_frames = transposed ? (taps - 1) * dilation / stride : 0;
}

Job::Job(const Geometry& geometry, const ConvolutionCall& call, const Backend& backend)
    : Geometry(geometry),
      call(call),
      kernels(*backend.kernels->convolution),
      steps(transposed ? divide_up(call.outputs + call.before % stride, stride) : call.outputs),
      backend_(backend),
      origin_(transposed ? call.before / stride - earlier_frames : -call.before),
      cut_(transposed ? call.before % stride : 0) {}

double Job::work() const {
    constexpr double moving = 16;  // one value of x or y
    const double weights = double(groups * group_weights()), rows = double(call.count) * double(steps);
    // Fewer than four rows wait for the weights, and take about as long as four.
    return weights * std::max(rows, 4.0) + moving * rows * double(channels * step_frames + units * step_outputs);
}

void Job::activate(const Activation& activation, Rows rows, Size count, Size length) const {
    if (activation.kind == ACT_IDENTITY) return;
    if (rows.stride == length * item) length *= count, count = 1;
    const auto forward = backend_.kernels->activations->forward;
    for (Size row = 0; row < count; ++row)
        forward(&activation, backend_.math, row_at(rows, row), row_at(rows, row), length);
}

void Job::read(Size sequence, Size channel, Size channels, Size first, Size apart, Size frames, Rows strip) const {
    const Signal& x = call.x;
    const Size length = call.length;
    const auto lying_before = [&](Size frame) { return std::clamp(divide_up(frame - first, apart), Size(0), frames); };
    // Places [from, to) of the strip are copies of x, which begin at `frame` and move in a direction of 1, 0 or -1.
    const auto copy = [&](Size from, Size to, Size frame, Size direction) {
        if (from >= to) return;
        const Strided source{x.data + sequence * x.sequence + channel * x.channel + frame * x.frame, x.channel,
                             direction * apart * x.frame};
        kernels.read(source, channels, to - from, submatrix(strip, 0, from * item));
    };
    const auto clear = [&](Size from, Size to) {
        static constexpr double zero = 0;
        const Strided zeros{reinterpret_cast<const char*>(&zero), 0, 0};
        if (from < to) kernels.read(zeros, channels, to - from, submatrix(strip, 0, from * item));
    };

    // Whole blocks may overhang even the padding. There they read zeros.
    const Size begin = lying_before(0), end = lying_before(length), beyond = first + end * apart;
    Size from = 0, to = frames;
    // Short rows are quickest cleared all at once.
    const bool short_and_padded = strip.stride < line_bytes && end - begin < frames;
    const bool cleared = short_and_padded && call.input_activation.kind == ACT_IDENTITY;
    if (cleared) copy_row(strip.data, nullptr, channels * strip.stride);
    copy(begin, end, first + begin * apart, 1);
    switch (call.padding) {
        case MP_PAD_REFLECT:
            copy(0, begin, -first, -1);
            copy(end, to = lying_before(2 * length - 1), 2 * length - 2 - beyond, -1);
            break;
        case MP_PAD_REPLICATE:
            copy(0, begin, 0, 0);
            copy(end, frames, length - 1, 0);
            break;
        case MP_PAD_CIRCULAR:
            copy(0, begin, first + length, 1);
            copy(end, to = lying_before(2 * length), beyond - length, 1);
            break;
        default:
            from = begin, to = end;
    }
    activate(call.input_activation, submatrix(strip, 0, from * item), channels, to - from);
    if (!cleared) clear(0, from), clear(to, frames);
    if (transposed && scales) kernels.scale(strip, channels, frames, scales + channel * item);
}

void Job::write(Size sequence, Size unit, Size units, Size first, Size steps, Rows sums) const {
    const Size start = first * step_outputs - cut_, begin = std::max<Size>(start, 0);
    const Size count = std::min(start + steps * step_outputs, call.outputs) - begin;
    const Rows y = y_at(sequence, unit, begin);
    kernels.finish(submatrix(sums, 0, (begin - start) * item), units, count, finish_at(sequence, unit, begin), y);
    activate(call.activation, y, units, count);
}

Finish Job::finish_at(Size sequence, Size unit, Size output) const {
    return {!transposed && scales ? scales + unit * item : nullptr,
            call.bias ? static_cast<const char*>(call.bias) + unit * item : nullptr,
            part_of(call.addend, sequence, unit, output)};
}

}  // namespace convolution
