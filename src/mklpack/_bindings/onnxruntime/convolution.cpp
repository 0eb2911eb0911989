// Conv along one axis, as a product: each output position of each sequence is a row, which holds its window of X.
//
// X is (N, channels, length) and Y is (N, units, outputs). A task takes a run of rows through all three stages while
// they are in cache: gather the windows, multiply, and turn the results into Y's layout.
#include "_bindings/onnxruntime/packed_matrix.h"
#include "_bindings/onnxruntime/shared_weights.h"
#include "_bindings/onnxruntime/transpose.h"

namespace operators {
namespace convolution_node {

enum { X, W, B };
enum Padding { EXPLICIT, SAME_UPPER, SAME_LOWER };

constexpr Size most_task_rows = 96, least_task_rows = 12, most_lanes = 16, longest_step = 1 << 24;

// The matrix has a row for each tap and channel, in that order.
struct Filters {
    Filters(Backend backend, const float* by_tap, Size units, Size channels, Size taps, const Threads* threads)
        : channels(channels), taps(taps), matrix(backend, by_tap, taps * channels, units, threads) {}

    const Size channels, taps;
    const PackedMatrix matrix;
};

// One call.
struct Job {
    const Filters& filters;
    const float *x, *bias;
    float* y;
    Activation activation;
    Size length, outputs, stride, dilation, padding;
    Size rows, task_rows = 0;
    const Threads* product_threads = nullptr;
    float* scratch = nullptr;
    std::atomic<bool> out_of_memory{false};

    // Taps that are neighbours in X, and so are gathered together.
    Size run() const { return dilation == 1 ? filters.taps : 1; }
    Size window_stride() const { return stride_for(filters.matrix.k * item) / item; }
    Size result_stride() const { return stride_for(filters.matrix.units * item) / item; }
    Size window_values() const { return times(task_rows, window_stride()); }
    Size result_values() const { return times(task_rows, result_stride()); }
    Size staged_values() const {
        const Size positions = times(std::min(task_rows, outputs) - 1, stride) + run();
        return round_up(times(positions, filters.channels), line_bytes / item);
    }
    Size thread_values() const { return window_values() + result_values() + staged_values(); }

    // Calls part(sequence, its first output, count, rows so far) for each sequence that has some of these rows.
    template <class Part>
    void each_sequence(Size first, Size count, Part part) const {
        Size sequence = first / outputs, output = first % outputs;
        for (Size done = 0; done < count; ++sequence, output = 0) {
            const Size some = std::min(count - done, outputs - output);
            part(sequence, output, some, done);
            done += some;
        }
    }

    // Writes the channels of `count` positions, which are zero outside the sequence.
    void read_positions(Size sequence, Size first, Size count, float* to, Size to_stride) const {
        const Size channels = filters.channels;
        const Size begin = std::clamp(-first, Size(0), count), end = std::clamp(length - first, begin, count);
        for (Size i = 0; i < begin; ++i) std::fill_n(to + i * to_stride, channels, 0.f);
        for (Size i = end; i < count; ++i) std::fill_n(to + i * to_stride, channels, 0.f);
        if (begin == end) return;
        const float* from = x + sequence * channels * length + first + begin;
        transpose(filters.matrix.kernels, from, length, channels, end - begin, to + begin * to_stride, to_stride);
    }

    void gather(Size sequence, Size output, Size count, float* windows, float* staged) const {
        const Size channels = filters.channels, apart = window_stride();
        for (Size tap = 0; tap < filters.taps; tap += run(), windows += run() * channels) {
            const Size first = output * stride - padding + tap * dilation;
            if (count == 1) {
                read_positions(sequence, first, run(), windows, channels);
            } else if (run() == 1 && stride == 1) {
                read_positions(sequence, first, count, windows, apart);
            } else {
                read_positions(sequence, first, (count - 1) * stride + run(), staged, channels);
                for (Size i = 0; i < count; ++i)
                    std::copy_n(staged + i * stride * channels, run() * channels, windows + i * apart);
            }
        }
    }

    void task(Size index, int thread) {
        const PackedMatrix& matrix = filters.matrix;
        const Size first = index * task_rows, count = std::min(task_rows, rows - first), units = matrix.units;
        float* windows = scratch + thread * thread_values();
        float *results = windows + window_values(), *staged = results + result_values();

        each_sequence(first, count, [&](Size sequence, Size output, Size some, Size done) {
            gather(sequence, output, some, windows + done * window_stride(), staged);
        });
        // With one output for each sequence, the two layouts are the same.
        const Rows products = outputs == 1 ? rows_of(y + first * units, units) : rows_of(results, result_stride());
        const Rows gathered = rows_of(windows, window_stride());
        if (!matrix.multiply(count, gathered, products, false, bias, activation, false, product_threads))
            out_of_memory = true;
        if (outputs == 1) return;
        each_sequence(first, count, [&](Size sequence, Size output, Size some, Size done) {
            transpose(matrix.kernels, results + done * result_stride(), result_stride(), some, units,
                      y + sequence * units * outputs + output, outputs);
        });
    }
};

void run(Job& job, const Threads* threads) {
    const PackedMatrix& matrix = job.filters.matrix;
    const double work = double(job.rows) * double(matrix.k) * double(matrix.units);
    const int worthwhile = threads_for_product(threads, work);
    const Size sharers = std::min<Size>(std::clamp(worthwhile, 1, threads->count), divide_up(job.rows, least_task_rows));
    job.task_rows = divide_up(job.rows, divide_up(job.rows, most_task_rows * sharers) * sharers);
    // Whole squares are the quickest to transpose.
    if (job.task_rows > 2 * most_lanes) job.task_rows = round_up(job.task_rows, most_lanes);
    const Size tasks = divide_up(job.rows, job.task_rows);
    need_memory(tasks < TEAM_MOST_TASKS);

    // Rows too few to share out leave the threads to the product, which shares out its columns.
    const Threads alone{1, nullptr, nullptr};
    job.product_threads = tasks == 1 ? threads : &alone;
    const Block scratch = new_block(sharers, times(job.thread_values(), item));
    need_memory(scratch != nullptr);
    job.scratch = reinterpret_cast<float*>(scratch.get());

    ScopedTeam team(threads, int(sharers), false, work);
    run_tasks(team, tasks, [&](Size index, int thread) { job.task(index, thread); });
    need_memory(!job.out_of_memory);
}

class ConvolutionKernel : public Kernel {
public:
    explicit ConvolutionKernel(const Attributes& attributes)
        : backend_(attributes.backend("precision")),
          activation_(attributes.activation("activation")),
          stride_(attributes.integer("stride", 1, longest_step)),
          dilation_(attributes.integer("dilation", 1, longest_step)),
          before_(attributes.integer("pad_before", 0, longest_step)),
          after_(attributes.integer("pad_after", 0, longest_step)),
          padding_(attributes.integer("padding", EXPLICIT, SAME_LOWER)),
          weights_(attributes) {}

    void compute(const Call& call) const override {
        const Filters& filters = weights_.get([&] { return pack(call); });
        const Tensor x = call.input(X), bias = call.input(B);
        x.need_axes(3, ort::fail);
        x.need_shape({x.dims[0], filters.channels, x.dims[2]}, ort::fail);
        bias.need_shape({filters.matrix.units}, ort::fail);

        const Size count = x.dims[0], length = times(x.dims[2], 1), reach = times(filters.taps - 1, dilation_) + 1;
        Size before = before_, after = after_;
        if (padding_ != EXPLICIT) {
            const Size total = std::max<Size>(0, (divide_up(length, stride_) - 1) * stride_ + reach - length);
            before = (total + (padding_ == SAME_LOWER)) / 2;
            after = total - before;
        }
        if (length + before + after < reach) {
            throw Error{ort::invalid_argument,
                        "X is shorter than the kernel's " + std::to_string(reach) + " steps: " + text(x.dims)};
        }

        const Size outputs = (length + before + after - reach) / stride_ + 1;
        float* y = call.output(0, {count, filters.matrix.units, outputs});
        if (!y || count == 0) return;
        Job job{filters, x.floats(), bias.floats(), y, activation_, length, outputs, stride_, dilation_, before,
                times(count, outputs)};
        run(job, call.threads());
    }

private:
    std::unique_ptr<Filters> pack(const Call& call) const {
        const Tensor w = call.input(W);
        w.need_axes(3);
        const Size units = w.dims[0], channels = w.dims[1], taps = w.dims[2], k = times(channels, taps);
        std::vector<float> by_tap(size_t(w.size()));
        for (Size start = 0; start < w.size(); start += k)
            transpose(*backend_.kernels, w.floats() + start, taps, channels, taps, by_tap.data() + start, channels);
        return std::make_unique<Filters>(backend_, by_tap.data(), units, channels, taps, call.threads());
    }

    const Backend backend_;
    const Activation activation_;
    const Size stride_, dilation_, before_, after_, padding_;
    const SharedWeights<Filters> weights_;
};

}  // namespace convolution_node

const Operator convolution{
    "Convolution",
    {{"X", ort::float32, ort::required}, {"W", ort::float32, ort::required}, {"B", ort::float32, ort::optional}},
    1,
    make<convolution_node::ConvolutionKernel>};

}  // namespace operators
