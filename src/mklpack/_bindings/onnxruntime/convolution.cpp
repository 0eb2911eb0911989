// Conv and ConvTranspose along one axis, with the nodes around them:
//
//     Y = activation(convolution(pad(input_activation(X))) + B + Z)
//
// X is (N, channels, length), and W is as ONNX has it. Z usually has the convolution's shape, but may broadcast.
#include "_bindings/onnxruntime/broadcasting.h"
#include "_bindings/onnxruntime/host.h"
#include "_bindings/onnxruntime/node.h"

namespace operators {
namespace convolution_node {

enum { X, W, B, Z };
enum Padding { EXPLICIT, SAME_UPPER, SAME_LOWER };

// A file stores these numbers as pad_mode.
static_assert(MP_PAD_ZEROS == 0 && MP_PAD_REFLECT == 1 && MP_PAD_REPLICATE == 2);

constexpr Size longest_step = 1 << 24;

struct Filters : ConvolutionWeights {
    explicit Filters(const Node& node) : ConvolutionWeights{} {
        const Tensor w = node.weights(W);
        w.need_axes(3);
        const Size groups = node.integer("groups", 1, longest_step);
        const Size all = w.dims[0], grouped = times(w.dims[1], groups);
        if (w.size() == 0 || all % groups)
            throw Error{ort::invalid_argument, "W is empty, or does not suit the groups: " + text(w.dims)};
        const bool transposed = node.flag("transposed");
        description = {transposed ? all : grouped,
                       transposed ? grouped : all,
                       w.dims[2],
                       node.integer("stride", 1, longest_step),
                       node.integer("dilation", 1, longest_step),
                       groups,
                       transposed};
        backend = int(current_host().backend);
        itemsize = item;
        values = w.data;
        const int precision = int(node.integer("precision", 0, MP_PRECISIONS - 1));
        need_memory(mp_convolution_pack(this, precision, node.threads()) == MP_OK);
    }

    Filters(const Filters&) = delete;
    ~Filters() { mp_convolution_free(this); }
};

Signal signal_of(const float* data, const Dims& dims) {
    return {bytes(data), dims[1] * dims[2] * item, dims[2] * item, item};
}

class ConvolutionKernel : public Kernel {
public:
    explicit ConvolutionKernel(const Node& node)
        : filters_(node.shared<Filters>([&] { return std::make_unique<Filters>(node); })),
          backend_(node.backend("precision")),
          before_(node.integer("pad_before", 0, longest_step)),
          after_(node.integer("pad_after", 0, longest_step)),
          output_padding_(node.integer("output_padding", 0, is_transposed() ? longest_step : 0)),
          padding_(node.integer("padding", EXPLICIT, SAME_LOWER)),
          length_(is_transposed() && padding_ != EXPLICIT ? node.integer("length", 1, PTRDIFF_MAX) : 0) {
        const int last_mode = is_transposed() ? MP_PAD_ZEROS : MP_PAD_REPLICATE;
        options_.padding = int(node.integer("pad_mode", MP_PAD_ZEROS, last_mode));
        options_.input_activation = node.activation("input_activation");
        options_.activation = node.activation("activation");
    }

    void compute(const Call& call) const override {
        const ConvolutionDescription& layer = filters_->description;
        const Tensor x = call.input(X), bias = call.input(B), z = call.input(Z);
        const ort::Code code = is_transposed() ? ort::invalid_argument : ort::fail;
        x.need_axes(3, code);
        x.need_shape({x.dims[0], layer.channels, x.dims[2]}, code);
        bias.need_shape({layer.units}, ort::fail);

        ConvolutionCall sums = sized_for(x);
        sums.x = signal_of(x.floats(), x.dims);
        if (is_transposed() && sums.length == 0) read_one_frame_of_zeros(sums);
        sums.bias = bias.data;
        const Dims dims{sums.count, layer.units, sums.outputs};
        if (z.present && z.dims != dims) return add_by_broadcasting(call, sums, dims, z);
        sums.y = signal_of(call.output(0, dims), dims);
        sums.addend = signal_of(z.floats(), dims);
        if (sums.y.data) need_memory(mp_convolution_forward(filters_.get(), &sums, call.threads()) == MP_OK);
    }

private:
    bool is_transposed() const { return filters_->description.transposed; }

    ConvolutionCall sized_for(const Tensor& x) const {
        const ConvolutionDescription& layer = filters_->description;
        const Size length = x.dims[2], reach = times(layer.taps - 1, layer.dilation) + 1;
        times(length, layer.stride);
        Size before = before_, after = after_ - output_padding_;
        if (padding_ != EXPLICIT) {
            const Size wanted = length_ ? mp_convolution_outputs(&layer, length, 0, -output_padding_) - length_
                                        : (divide_up(length, layer.stride) - 1) * layer.stride + reach - length;
            const Size total = std::max<Size>(0, wanted);
            before = (total + (padding_ == SAME_LOWER)) / 2;
            after = total - before;
        }
        ConvolutionCall sums = options_;
        sums.count = x.dims[0], sums.length = length, sums.before = before;
        sums.outputs = length_ ? length_ : mp_convolution_outputs(&layer, length, before, after);
        if (length_ && length_ >= mp_convolution_outputs(&layer, length + 1, 0, -output_padding_))
            throw Error{ort::invalid_argument, "X is too short for output_shape: " + text(x.dims)};
        // Cuts that leave something of one frame may be those of a Slice, whose result may be empty.
        if (is_transposed() && length == 0 && before + after < reach) sums.outputs = std::max<Size>(0, sums.outputs);
        else if (sums.outputs < 1)
            throw Error{ort::invalid_argument, "X is too short to give an output: " + text(x.dims)};
        if (sums.padding != MP_PAD_ZEROS && length <= (sums.padding == MP_PAD_REFLECT ? std::max(before, after) : 0))
            throw Error{length ? ort::invalid_argument : ort::fail, "X is too short for its padding: " + text(x.dims)};
        return sums;
    }

    // For an X of no frames, which the engine does not take. Y may still have some, with the bias in them.
    static void read_one_frame_of_zeros(ConvolutionCall& sums) {
        static const float zero = 0;
        sums.x = {bytes(&zero), 0, 0, item};
        sums.length = 1;
        sums.input_activation = {ACT_IDENTITY, 0, 0};
    }

    void add_by_broadcasting(const Call& call, ConvolutionCall sums, const Dims& dims, const Tensor& z) const {
        const Dims whole = broadcast(dims, z.dims);
        float* y = call.output(0, whole);
        const Size count = size_of(whole);
        if (!y || count == 0) return;

        const Block plain = new_block(times(times(dims[0], dims[1]), dims[2]), item);
        need_memory(plain != nullptr);
        const float* values = reinterpret_cast<const float*>(plain.get());
        sums.y = signal_of(values, dims);
        sums.activation = {ACT_IDENTITY, 0, 0};
        need_memory(mp_convolution_forward(filters_.get(), &sums, call.threads()) == MP_OK);
        for (Size i = 0; i < count; ++i)
            y[i] = values[place_in(dims, whole, i)] + z.floats()[place_in(z.dims, whole, i)];
        backend_.kernels->activations->forward(&options_.activation, backend_.math, y, y, count);
    }

    const std::shared_ptr<const Filters> filters_;
    const Backend backend_;
    const Size before_, after_, output_padding_, padding_;
    const Size length_;  // of Y, where a transposed node's pads follow from that; else 0
    ConvolutionCall options_{};
};

}  // namespace convolution_node

const Operator convolution{"Convolution",
                           {{"X", ort::float32, ort::required},
                            {"W", ort::any_type, ort::required},
                            {"B", ort::float32, ort::optional},
                            {"Z", ort::float32, ort::optional}},
                           1,
                           make<convolution_node::ConvolutionKernel>};

}  // namespace operators
