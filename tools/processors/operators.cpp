// Calls every operator of the engine on sizes that fill no vector or tile, with little enough work for an emulator.
//
//     operators RECORD            records the results of the generic build in float64, which the test suite vouches for
//     operators RECORD BUILD...   holds those builds to the record, in every precision
#include <cstring>
#include <deque>
#include <vector>

#include "_engine/system/blocks.h"
#include "comparison.h"

// These take the place of the engine's own, so that its scratch starts as NaNs, and a step beyond the end crashes.
void* mp_block_new(size_t bytes, int) {
    const size_t whole_lines = (bytes + 63) / 64 * 64;
    return std::memset(new_guarded(whole_lines), 0xff, whole_lines);
}

void mp_block_free(void* block) {
    if (block) free_guarded(block);
}

namespace {

const Threads one_thread{1, nullptr, nullptr};
const Threads* const threads = &one_thread;
constexpr Activation identity{ACT_IDENTITY, 0, 0}, leaky{ACT_LEAKY_RELU, 0.2, 0}, silu{ACT_SILU, 0, 0};

void convolution(Trial& t) {
    struct Case { ConvolutionDescription d; Size length; };
    const Case cases[] = {
        // Direct sums, of each channel alone too.
        {{3, 5, 3, 1, 1, 1, 0}, 131}, {{1, 19, 10, 5, 1, 1, 0}, 403}, {{21, 21, 7, 1, 2, 21, 0}, 77},
        {{6, 14, 5, 2, 1, 2, 0}, 15}, {{5, 7, 6, 3, 1, 1, 1}, 53}, {{37, 1, 7, 1, 1, 1, 0}, 150},
        // Windows.
        {{101, 67, 1, 1, 1, 1, 0}, 35}, {{35, 21, 3, 1, 1, 1, 0}, 1}, {{35, 21, 5, 3, 2, 1, 0}, 41},
        {{38, 34, 3, 1, 1, 2, 0}, 11}, {{33, 19, 5, 2, 1, 1, 1}, 17},
        // Toom-Cook: each transform, several segments, joined ones, parts, a stride and a dilation.
        {{49, 17, 4, 2, 1, 1, 0}, 123}, {{51, 35, 3, 1, 1, 1, 0}, 61}, {{49, 13, 4, 1, 3, 1, 0}, 67},
        {{99, 13, 5, 1, 1, 1, 0}, 59}, {{49, 13, 11, 1, 1, 1, 0}, 63}, {{17, 13, 9, 1, 1, 1, 0}, 65},
        {{49, 13, 6, 3, 1, 1, 1}, 59}, {{1, 33, 64, 16, 1, 1, 0}, 1021},
    };
    int turn = 0;
    for (const auto& [d, length] : cases) {
        for (const bool live : {true, false}) {
            const Size count = 1 + turn / 2 % 2, before = length > 2 ? 2 : 1, item = t.item;
            const Size outputs = mp_convolution_outputs(&d, length, before, 1), terms = d.channels / d.groups * d.taps;
            const int padding = d.transposed || length == 1 ? MP_PAD_ZEROS : turn / 2 % 4;
            const Array values(t, d.units * terms, 1 / std::sqrt(terms)), bias(t, d.units, 0.1);
            const Array x(t, count * d.channels * length), gains(t, d.transposed ? d.channels : d.units);
            const Array y(t, count * d.units * outputs), addend(t, count * d.units * outputs, 0.1);
            const auto like_y = [&, units = d.units](const Array& a) {
                return Signal{a.data, units * outputs * item, outputs * item, item};
            };
            const Size sequence = d.channels * length * item;
            const Signal input = turn % 3 ? Signal{x.data, sequence, length * item, item}
                                          : Signal{x.data, sequence, item, d.channels * item};
            const Size kept_bytes = turn / 2 % 3 ? 4096 : 0;  // of the transformed weights: a few, or all
            ConvolutionWeights weights{d, MP_NATIVE, item, values.data, live ? gains.data : nullptr,
                                       kept_bytes, nullptr};
            if (!live) succeed(mp_convolution_pack(&weights, t.precision, threads));
            const ConvolutionCall call{count, length, outputs, before, padding, input, like_y(y), like_y(addend),
                                       bias.data, turn % 5 ? identity : leaky, turn % 7 ? identity : silu};
            succeed(mp_convolution_forward(&weights, &call, threads));
            mp_convolution_free(&weights);
            compare(y);
            ++turn;
        }
    }
}

void dense(Trial& t) {
    const Size cases[][3] = {{1, 67, 131},  {2, 5, 3},    {3, 130, 17}, {7, 33, 81},
                             {13, 531, 19}, {31, 37, 70}, {137, 9, 33}};
    for (const auto& [rows, inputs, outputs] : cases) {
        for (const int transposed : {0, 1}) {
            for (const bool live : {true, false}) {
                const Array values(t, inputs * outputs, 1 / std::sqrt(inputs)), bias(t, outputs), x(t, rows * inputs);
                const Array y(t, rows * outputs), z(t, rows * outputs), dy(t, rows * outputs), dx(t, rows * inputs);
                const Array dweight(t, inputs * outputs), dbias(t, outputs);
                // Narrow formats are packed from PyTorch's layout alone.
                Backend backend = mp_backend(MP_NATIVE, t.item, transposed && !live ? t.precision : MP_FULL);
                WeightMatrix weights =
                    mp_weight_matrix(backend, values.rows(transposed ? inputs : outputs), transposed, inputs, outputs);
                if (!live) succeed(mp_weight_matrix_pack(&weights, threads));
                const DenseCall call{rows, x.rows(inputs), y.rows(outputs), z.rows(outputs), bias.data, silu,
                                     rows == 7};
                succeed(mp_dense_forward(&weights, &call, threads));
                const DenseGradients gradients{rows, call.x, call.z, dy.rows(outputs), dx.rows(inputs), silu,
                                               dweight.data, dbias.data};
                succeed(mp_dense_backward(&weights, &gradients, threads));
                mp_weight_matrix_free(&weights);
                compare(y, dx, dweight, dbias);
            }
        }
    }
}

void recurrent_layer(Trial& t, const char* kind, Size count, bool training) {
    const Size inputs = 21, hidden = 37, steps = 3, item = t.item;
    const Activation sigmoid{ACT_SIGMOID, 0, 0}, tanh{ACT_TANH, 0, 0};
    const RecurrentDescription d{kind, inputs, hidden, 0, 1, 0, 0, 1, 0, 0, 0, 0, sigmoid, tanh, tanh};
    const Backend backend = t.backend();
    RecurrentStack* stack = mp_stack_new(&d, backend, backend.format);
    std::deque<Array> parameters, dparameters;
    std::vector<void*> values, dvalues;
    for (int parameter = 0; parameter < PARAMETER_COUNT; ++parameter) {
        const Shape shape = mp_stack_shape(stack, 0, parameter);
        if (const Size size = shape.rows * (shape.columns ? shape.columns : 1)) {
            values.push_back(parameters.emplace_back(t, size, 0.2).data);
            dvalues.push_back(dparameters.emplace_back(t, size).data);
        }
    }
    RecurrentWeights* weights = mp_weights_new(stack, values.data(), !training, threads);
    const Array x(t, steps * count * inputs), dx(t, steps * count * inputs);
    const Array y(t, steps * count * hidden), dy(t, steps * count * hidden);
    const auto series = [&](const Array& a, Size width) {
        return Series{a.data, count * width * item, width * item, 0};
    };
    RecurrentCall call{};
    call.batch.count = count, call.batch.steps = steps, call.x = series(x, inputs), call.y = series(y, hidden);
    RecurrentTape* tape = nullptr;
    succeed(mp_recurrent_forward(weights, &call, training ? &tape : nullptr, nullptr, threads));
    compare(y);
    if (training) {
        const RecurrentGradients gradients{series(dy, hidden), series(dx, inputs), {}, {}, dvalues.data()};
        succeed(mp_recurrent_backward(weights, tape, &gradients, threads));
        compare(dx, dparameters[WEIGHT_IH], dparameters[WEIGHT_HH], dparameters[BIAS_HH]);
        mp_tape_free(tape);
    }
    mp_weights_free(weights), mp_stack_free(stack);
}

// Training is on live weights, and inference on packed ones.
template <bool training>
void recurrent(Trial& t) {
    for (const char* kind : {"rnn", "lstm", "gru"}) {
        for (const Size count : {1, 3, 13}) recurrent_layer(t, kind, count, training);
    }
}

// (N, T, channels), with the channels or the steps contiguous.
ScanArray scan_array(const Trial& t, const Array& a, Size steps, Size channels, bool steps_last = false) {
    const Size sequence = steps * channels * t.item;
    if (steps_last) return {a.data, sequence, t.item, 0, steps * t.item};
    return {a.data, sequence, channels * t.item, 0, t.item};
}

void state_space(Trial& t) {
    const ScanDescription cases[] = {
        {2, 19, 37, 1, 1, 16, 1, 1, 0, 1, 0, 1e9}, {1, 70, 18, 1, 2, 5, 1, 1, 0, 1, 0, 1e9},
        {2, 1, 37, 1, 1, 19, 1, 1, 0, 1, 0, 1e9},  {1, 35, 21, 1, 1, 19, 1, 1, 0, 1, 0.5, 1},
        {1, 71, 3, 19, 1, 21, 0, 1, 1, 1, 0, 1e9}, {2, 21, 4, 5, 2, 35, 0, 1, 0, 1, 0.5, 1},
        {2, 1, 3, 19, 1, 21, 0, 1, 1, 1, 0, 1e9},  {1, 37, 1, 64, 1, 16, 0, 1, 1, 1, 0, 1e9},
    };
    bool steps_last = false;
    for (const ScanDescription& d : cases) {
        const Size rows = d.sequences * d.steps, channels = d.heads * d.head_size, width = d.groups * d.states;
        const Size states = d.sequences * channels * d.states, rate_count = d.heads * (d.rate_per_state ? d.states : 1);
        const Array x(t, rows * channels), gate(t, rows * channels), y(t, rows * channels), dt(t, rows * d.heads);
        const Array dx(t, rows * channels), dgate(t, rows * channels), dy(t, rows * channels), ddt(t, rows * d.heads);
        const Array b(t, rows * width), c(t, rows * width), db(t, rows * width), dc(t, rows * width);
        const Array rates(t, rate_count), bias(t, d.heads), skip(t, channels), initial(t, states), final(t, states);
        const Array drates(t, rate_count), dbias(t, d.heads), dskip(t, channels);
        const Array dinitial(t, states), dfinal(t, states);
        const auto wide = [&](const Array& a) { return scan_array(t, a, d.steps, channels, steps_last); };
        const auto by_head = [&](const Array& a) { return scan_array(t, a, d.steps, d.heads, steps_last); };
        const auto by_group = [&](const Array& a) {
            ScanArray array = scan_array(t, a, d.steps, width, steps_last);
            array.group = d.states * array.channel;
            return array;
        };
        std::vector<int64_t> segments(rows);
        for (Size row = 0; row < rows; ++row) segments[row] = row / 13;
        const ScanCall call{wide(x), wide(gate), wide(y), by_head(dt), by_group(b), by_group(c), rates.data, bias.data,
                            skip.data, d.groups > 1 ? segments.data() : nullptr, initial.data, final.data};
        const ScanGradients gradients{wide(dy), wide(dx), wide(dgate), by_head(ddt), db.data, dc.data, drates.data,
                                      dbias.data, dskip.data, dinitial.data, dfinal.data};
        succeed(mp_scan_forward(t.backend().kernels, &d, &call, threads));
        succeed(mp_scan_backward(t.backend().kernels, &d, &call, &gradients, threads));
        compare(y, final, dx, dgate, ddt, db, dc, drates, dbias, dskip, dinitial);
        steps_last = !steps_last;
    }
}

// The causal convolution, the linear scan and the gated norm.
void around_scans(Trial& t) {
    const Kernels* kernels = t.backend().kernels;
    const Size cases[][4] = {{37, 35, 4, 0}, {37, 35, 4, 1}, {1, 67, 4, 0}, {3, 5, 7, 1}, {70, 17, 2, 0}};
    for (const auto& [steps, channels, taps, steps_last] : cases) {
        const Size size = 2 * steps * channels, past_size = 2 * (taps - 1) * channels;
        const Array x(t, size), other(t, size), y(t, size), dx(t, size), dother(t, size), dy(t, size);
        const Array weight(t, channels * taps), dweight(t, channels * taps), bias(t, channels), dbias(t, channels);
        const Array past(t, past_size), dpast(t, past_size), initial(t, 2 * channels), dinitial(t, 2 * channels);
        const auto view = [&, channels = channels, last = steps_last](const Array& a, Size length) {
            return scan_array(t, a, length, channels, last);
        };

        const CausalConvolutionDescription filter{2, steps, channels, taps, 1};
        CausalConvolutionCall filtering{view(x, steps), view(y, steps), weight.data, bias.data, nullptr,
                                        view(past, taps - 1), taps - 1, 0};
        const CausalConvolutionGradients dfilter{view(dy, steps), view(dx, steps), view(dpast, taps - 1), dweight.data,
                                                 dbias.data};
        succeed(mp_causal_convolution_backward(kernels, &filter, &filtering, &dfilter, threads));
        filtering.advance = steps == 1;
        succeed(mp_causal_convolution_forward(kernels, &filter, &filtering, threads));
        compare(y, past, dx, dpast, dweight, dbias);

        const LinearScanDescription scan{2, steps, channels};
        const LinearScanCall scanning{view(x, steps), view(other, steps), view(y, steps), initial.data};
        const LinearScanGradients dscan{view(dy, steps), view(dx, steps), view(dother, steps), dinitial.data};
        succeed(mp_linear_scan_forward(kernels, &scan, &scanning, threads));
        succeed(mp_linear_scan_backward(kernels, &scan, &scanning, &dscan, threads));
        compare(y, dx, dother, dinitial);

        const GatedNormDescription norm{2 * steps, 1, channels, int(steps_last), 1e-5};
        const GatedNormCall norming{x.rows(channels), other.rows(channels), y.rows(channels), bias.data};
        const GatedNormGradients dnorm{dy.rows(channels), dx.rows(channels), dother.rows(channels), dbias.data};
        succeed(mp_gated_norm_forward(kernels, &norm, &norming, threads));
        succeed(mp_gated_norm_backward(kernels, &norm, &norming, &dnorm, threads));
        compare(y, dx, dother, dbias);
    }
}

// Every kind of step, with operands that broadcast along each axis.
void formula(Trial& t) {
    const Backend backend = t.backend();
    const FormulaStep steps[] = {
        {FORMULA_INPUT, 0, 0, 0, {}},    {FORMULA_INPUT, 1, 0, 0, {}},      {FORMULA_INPUT, 2, 0, 0, {}},
        {FORMULA_MULTIPLY, 0, 1, 0, {}}, {FORMULA_SINE, 3, 0, 0, {}},       {FORMULA_MEAN, 4, 0, 0, {}},
        {FORMULA_SUBTRACT, 4, 5, 0, {}}, {FORMULA_CONSTANT, 0, 0, 1.5, {}}, {FORMULA_ADD, 7, 2, 0, {}},
        {FORMULA_DIVIDE, 6, 8, 0, {}},   {FORMULA_ACTIVATE, 9, 0, 0, silu},
    };
    const FormulaDescription d{steps, int(std::size(steps))};
    for (const Size length : {3, 16, 37, 1100}) {
        const Array x(t, 2 * 5 * length, 20), by_row(t, 5), by_column(t, length), y(t, 2 * 5 * length);
        const FormulaInput inputs[] = {{x.data, {2, 5, length}, {5 * length * t.item, length * t.item}},
                                       {by_row.data, {1, 5, 1}, {0, t.item}},
                                       {by_column.data, {1, 1, length}, {0, 0}}};
        succeed(mp_formula_forward(&backend, &d, inputs, reinterpret_cast<float*>(y.data), threads));
        compare(y);
    }
}

void pooling(Trial& t) {
    const Backend backend = t.backend();
    const PoolingAxis flat{1, 1, 1, 1, 0, 1}, halved{75, 37, 2, 2, 0, 1}, sliding{41, 41, 3, 1, 1, 1};
    const PoolingAxis thirds{107, 36, 5, 3, 2, 1}, whole{53, 1, 53, 1, 0, 1}, small{7, 4, 3, 2, 1, 1};
    for (const int kind : {POOL_MAX, POOL_MEAN, POOL_PADDED_MEAN}) {
        for (const PoolingAxis& width : {halved, sliding, thirds, whole, small}) {
            for (const PoolingDescription& d : {PoolingDescription{kind, 19, 1, flat, width},
                                                PoolingDescription{kind, 2, 1, small, width},
                                                PoolingDescription{kind, 1, 19, flat, width}}) {
                const Array x(t, d.images * d.depth * d.height.inputs * width.inputs);
                const Array y(t, d.images * d.depth * d.height.outputs * width.outputs);
                succeed(mp_pooling_forward(&backend, &d, x.data, y.data, threads));
                compare(y);
            }
        }
    }
}

// The norms, and the other operators whose result is as large as x.
void elementwise(Trial& t) {
    const Backend backend = t.backend();
    const Size cases[][3] = {{19, 37, 1}, {5, 7, 3}, {2, 19, 37}, {3, 2, 131}};
    for (const auto& [outer, channels, inner] : cases) {
        const Size size = outer * channels * inner, length = channels * inner;
        const Array x(t, size, 4), y(t, size), dy(t, size), dx(t, size);
        const Array weight(t, channels), bias(t, channels), dweight(t, channels), dbias(t, channels);
        const NormDescription norm{backend, outer, channels, inner, 1e-5, weight.data, bias.data, silu};
        std::vector<double> mean(channels), var(channels);
        for (const int of_batch : {1, 0}) {
            const NormStatistics statistics{mean.data(), var.data(), of_batch};
            succeed(mp_batch_norm_forward(&norm, &statistics, x.data, y.data, nullptr, threads));
            succeed(mp_batch_norm_backward(&norm, &statistics, x.data, dy.data, dx.data, dweight.data, dbias.data,
                                           threads));
            compare(y, dx, dweight, dbias);
        }
        if (inner > 1) succeed(mp_instance_norm_forward(&norm, x.data, y.data, threads)), compare(y);

        for (int kind = 0; kind < ACT_COUNT; ++kind) {
            if (kind == ACT_SQRT) continue;  // x has both signs
            const Activation f{kind, 0.2, 0.5};
            succeed(mp_activation_forward(&backend, &f, x.data, y.data, size, threads));
            succeed(mp_activation_backward(&backend, &f, x.data, nullptr, dy.data, dx.data, size, threads));
            compare(y, dx);
        }
        for (const int form : {SOFTMAX_PLAIN, SOFTMAX_LOGARITHM}) {
            const SoftmaxDescription softmax{outer, channels, inner, form};
            succeed(mp_softmax(&backend, &softmax, x.data, nullptr, y.data, threads));
            succeed(mp_softmax(&backend, &softmax, x.data, dy.data, dx.data, threads));
            compare(y, dx);
        }

        std::vector<int64_t> targets(outer, length - 1);
        targets[0] = -100;
        const CrossEntropyDescription loss{outer, length, targets.data(), -100};
        const Array losses(t, outer);
        succeed(mp_cross_entropy_forward(&backend, &loss, x.rows(length), losses.data, y.rows(length), threads));
        succeed(mp_cross_entropy_backward(&backend, &loss, y.rows(length), dy.data, dx.rows(length), threads));
        compare(losses, y, dx);

        succeed(mp_gating_forward(&backend, outer, length, dy.rows(length), x.rows(length), y.rows(length), threads));
        succeed(mp_transpose(&backend, outer, channels, inner, x.data, dx.data, threads));
        const PaddingDescription padding{MARGIN_REFLECT, t.item, outer, length, 3, 2};
        const Array padded(t, outer * (length + 5));
        succeed(mp_padding_forward(&padding, x.rows(length), padded.rows(length + 5), threads));
        compare(y, dx, padded);
    }
}

struct Operator {
    const char* name;
    void (*run)(Trial& trial);
    bool has_float64, narrows;
};
// Those that narrow come first.
constexpr Operator operators[] = {
    {"convolution", convolution, true, true},
    {"dense", dense, true, true},
    {"recurrent", recurrent<false>, true, true},
    {"training", recurrent<true>, true, false},
    {"state space", state_space, true, false},
    {"around scans", around_scans, true, false},
    {"formula", formula, false, false},
    {"pooling", pooling, true, false},
    {"elementwise", elementwise, true, false},
};

struct Precision {
    const char* name;
    Size item;
    int precision;
    double tolerance;
};
constexpr Precision precisions[] = {
    {"float64", 8, MP_FULL, 1e-12},     {"float32", 4, MP_FULL, 2e-5}, {"int16", 4, MP_INT16, 2e-3},
    {"bfloat16", 4, MP_BFLOAT16, 2e-2}, {"int8", 4, MP_INT8, 4e-2},
};

// Returns the count of wrong results.
int run_build(const char* name, FILE* record, bool recording) {
    const InstructionSet* build = mp_instruction_sets();
    while (build->name && (std::strcmp(build->name, name) || !build->supported())) ++build;
    if (!build->name) stop("this processor does not run one of the builds");
    mp_set_instruction_set(build);
    std::rewind(record);
    const bool only_narrow = std::strchr(name, '+');  // its other kernels are those of the build before the sign
    int failures = 0;
    for (const Operator& op : operators) {
        if (only_narrow && !op.narrows) break;
        std::printf("%-14s%-13s", name, op.name);
        const long start = std::ftell(record);
        for (const Precision& p : precisions) {
            if ((p.item == 8 && !op.has_float64) || (p.precision != MP_FULL && !op.narrows)) continue;
            if (only_narrow && p.precision == MP_FULL) continue;
            std::fseek(record, start, SEEK_SET);
            Trial trial{p.name, p.item, p.precision, p.tolerance, record, recording};
            op.run(trial);
            failures += trial.failures;
            if (recording) {
                std::printf(" %d results", trial.results);
                break;
            }
            std::printf(" %s %.0e", p.name, trial.worst);
        }
        std::printf("\n");
    }
    return failures;
}

}  // namespace

int main(int count, char** arguments) {
    std::setvbuf(stdout, nullptr, _IONBF, 0);  // so that a crash shows where it was
    const bool recording = count == 2;
    FILE* record = count < 2 ? nullptr : std::fopen(arguments[1], recording ? "wb" : "rb");
    if (!record) stop("usage: operators RECORD [BUILD...]");
    int failures = recording ? run_build("generic", record, true) : 0;
    for (int i = 2; i < count; ++i) failures += run_build(arguments[i], record, false);
    return std::fclose(record) || failures;
}
