// Conv and ConvTranspose along one axis, with the nodes around them:
//
//     Y = activation(convolution(pad(input_activation(X))) + B + Z)
//
// X is (N, channels, length), and W is as ONNX has it. Z usually has the convolution's shape, but may broadcast.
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

// The shape that two broadcast to.
Dims broadcast(Dims a, Dims b) {
    if (a.size() < b.size()) a.swap(b);
    Dims both = a;
    for (size_t axis = 0, offset = a.size() - b.size(); axis < b.size(); ++axis) {
        int64_t& size = both[offset + axis];
        if (size == 1) size = b[axis];
        if (b[axis] != size && b[axis] != 1)
            throw Error{ort::fail, "cannot add arrays of shapes " + text(a) + " and " + text(b)};
    }
    return both;
}

// Where value `index` of an array of shape `whole` lies in one that broadcasts to it.
Size place_in(const Dims& part, const Dims& whole, Size index) {
    Size place = 0, stride = 1;
    for (size_t i = 1; i <= part.size(); ++i) {
        const Size size = part[part.size() - i], whole_size = whole[whole.size() - i];
        place += size == 1 ? 0 : index % whole_size * stride;
        index /= whole_size, stride *= size;
    }
    return place;
}

class ConvolutionKernel : public Kernel {
public:
    explicit ConvolutionKernel(const Node& node)
        : filters_(node.shared<Filters>([&] { return std::make_unique<Filters>(node); })),
          backend_(node.backend("precision")),
          before_(node.integer("pad_before", 0, longest_step)),
          after_(node.integer("pad_after", 0, longest_step)),
          output_padding_(node.integer("output_padding", 0, is_transposed() ? longest_step : 0)),
          padding_(node.integer("padding", EXPLICIT, is_transposed() ? EXPLICIT : SAME_LOWER)) {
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
            const Size total = std::max<Size>(0, (divide_up(length, layer.stride) - 1) * layer.stride + reach - length);
            before = (total + (padding_ == SAME_LOWER)) / 2;
            after = total - before;
        }
        ConvolutionCall sums = options_;
        sums.count = x.dims[0], sums.length = length, sums.before = before;
        sums.outputs = mp_convolution_outputs(&layer, length, before, after);
        if (sums.outputs < 1)
            throw Error{ort::invalid_argument, "X is too short to give an output: " + text(x.dims)};
        const bool needs_frames = is_transposed() || sums.padding != MP_PAD_ZEROS;
        if (needs_frames && length <= (sums.padding == MP_PAD_REFLECT ? std::max(before, after) : 0))
            throw Error{length ? ort::invalid_argument : ort::fail, "X is too short for its padding: " + text(x.dims)};
        return sums;
    }

    void add_by_broadcasting(const Call& call, ConvolutionCall sums, const Dims& dims, const Tensor& z) const {
        const Dims whole = broadcast(dims, z.dims);
        float* y = call.output(0, whole);
        Size count = 1;
        for (const Size size : whole) count = times(count, size);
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
