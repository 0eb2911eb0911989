// One call of a convolution, as all the ways to compute it see it: frames to read, and outputs to write.
//
// They all work in steps. A step of an ordinary convolution moves `stride` frames along x and gives one output; a step
// of a transposed one moves one frame and gives `stride` outputs.
#pragma once

#include "_engine/kernels/convolution/table.h"
#include "_engine/rows.h"

namespace convolution {

constexpr Size strip_bytes = 16 * 1024;  // what a strip aims at, to stay in the first-level cache

// A description, with what follows from it.
struct Geometry : ConvolutionDescription {
    Geometry(const ConvolutionDescription& description, Size itemsize);

    Size item;
    Size group_channels, group_units;
    Size step_frames, step_outputs;
    Size earlier_frames;  // how many frames before its own a transposed convolution's step also reads

    Size group_weights() const { return group_channels * group_units * taps; }
    // The stride of a strip with so many frames. Short rows lie end to end.
    Size strip_stride(Size frames) const { return frames < 16 ? frames * item : stride_for(frames * item); }
};

class Job : public Geometry {
public:
    Job(const Geometry& geometry, const ConvolutionCall& call, const Backend& backend);

    // Fills a strip with `frames` frames, `apart` from each other, after the input's activation and padding.
    void read(Size sequence, Size channel, Size channels, Size first, Size apart, Size frames, Rows strip) const;
    // Finishes the sums of some steps into y.
    void write(Size sequence, Size unit, Size units, Size first, Size steps, Rows sums) const;

    // The parts of `write`, for a caller that finishes some outputs itself.
    Finish finish_at(Size sequence, Size unit, Size output) const;
    Rows y_at(Size sequence, Size unit, Size output) const { return part_of(call.y, sequence, unit, output); }
    void activate(const Activation& activation, Rows rows, Size count, Size length) const;

    // The first frame that a step reads. It is negative in the padding.
    Size frame_of(Size step) const { return origin_ + step * step_frames; }
    // In multiply-adds, or their equivalent in time.
    double work() const;

    const ConvolutionCall& call;
    const ConvolutionKernels& kernels;
    const Size steps;
    const char* scales = nullptr;  // a factor for each row of the weights, if they have any

private:
    Rows part_of(const Signal& array, Size sequence, Size unit, Size output) const {
        return submatrix({array.data, array.channel}, unit, sequence * array.sequence + output * item);
    }

    const Backend& backend_;
    const Size origin_;
    const Size cut_;  // the outputs of the first step that lie in front of y
};

}  // namespace convolution
