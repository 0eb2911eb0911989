#include "_bindings/onnxruntime/stored_weights.h"

#include "_bindings/onnxruntime/host.h"

namespace operators {
namespace {

template <class Value>
Value value_at(const char* values, Size index) {
    Value value;
    std::memcpy(&value, values + index * Size(sizeof value), sizeof value);
    return value;
}

// In groups of a fixed length, which the compiler makes into vectors.
template <class Value>
void fill_with(float* __restrict out, Size count, Value value) {
    constexpr Size group = 16;
    Size i = 0;
    for (; i + group <= count; i += group) {
        float values[group];
        for (Size lane = 0; lane < group; ++lane) values[lane] = value(i + lane);
        std::memcpy(out + i, values, sizeof values);
    }
    for (; i < count; ++i) out[i] = value(i);
}

}  // namespace

StoredWeights::StoredWeights(const Tensor& tensor) : widened_{tensor.name, true, ort::float32, {}, nullptr} {
    const auto need = [&](bool holds) {
        if (!holds) throw Error{ort::invalid_argument, tensor.name + std::string(" is not as mklpack stores weights")};
    };
    const Size body_bytes = tensor.size() - Size(sizeof header_);
    std::memcpy(&header_, tensor.data, sizeof header_);
    need(header_.axes >= 1 && header_.axes <= Size(std::size(header_.dims)));
    widened_.dims.assign(header_.dims, header_.dims + header_.axes);
    need(*std::min_element(widened_.dims.begin(), widened_.dims.end()) > 0);
    const Size count = widened_.size(), units = header_.units;
    scales_ = values_ = bytes(tensor.data) + sizeof header_;

    if (are_lent()) {
        const Host& host = current_host();
        need(units >= 0 && units < host.lent_count && host.lent[units].count == count);
        widened_.data = host.lent[units].values;
    } else if (are_outside()) {
        need(body_bytes == 0);
    } else if (header_.encoding == BFLOAT16) {
        need(body_bytes == 2 * count);
    } else {
        need(header_.encoding == INT8 || header_.encoding == INT16);
        need(units > 0 && header_.run > 0 && count % times(units, header_.run) == 0);
        need(body_bytes == units * item + (header_.encoding == INT8 ? 1 : 2) * count);
        values_ += units * item;
    }
}

Tensor StoredWeights::shaped(const Tensor& outside) const {
    Tensor tensor = are_in(outside) ? outside : widened_;
    const bool fits = are_in(outside) ? !StoredWeights(outside).are_outside()
                                      : outside.size_in_bytes() == tensor.size_in_bytes();
    if (!fits) throw Error{ort::invalid_argument, widened_.name + std::string(" is in no graph around the node")};
    tensor.name = widened_.name;
    tensor.data = outside.data;
    return tensor;
}

Tensor StoredWeights::widen(Block& memory) const {
    if (are_lent()) return widened_;
    memory = new_block(widened_.size(), item);
    need_memory(memory != nullptr);
    float* out = reinterpret_cast<float*>(memory.get());
    if (header_.encoding == INT8) {
        scale_into<int8_t>(out);
    } else if (header_.encoding == INT16) {
        scale_into<int16_t>(out);
    } else {
        fill_with(out, widened_.size(), [values = values_](Size i) {
            const uint32_t bits = uint32_t(value_at<uint16_t>(values, i)) << 16;
            return value_at<float>(bytes(&bits), 0);
        });
    }
    Tensor tensor = widened_;
    tensor.data = out;
    return tensor;
}

template <class Whole>
void StoredWeights::scale_into(float* out) const {
    const Size count = widened_.size(), units = header_.units, run = header_.run;
    const char* scales = scales_;
    for (Size start = 0; start < count; start += run == 1 ? units : run) {
        const char* values = values_ + start * Size(sizeof(Whole));
        const auto whole = [values](Size i) { return float(value_at<Whole>(values, i)); };
        const float scale = value_at<float>(scales, start / run % units);
        if (run == 1) fill_with(out + start, units, [=](Size i) { return value_at<float>(scales, i) * whole(i); });
        else fill_with(out + start, run, [=](Size i) { return scale * whole(i); });
    }
}

}  // namespace operators
