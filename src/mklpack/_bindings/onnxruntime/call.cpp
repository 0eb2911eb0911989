#include "_bindings/onnxruntime/call.h"

#include <functional>

namespace operators {
namespace {

void lend(void* context, int count, void (*work)(void*, size_t), void* argument) {
    // It reports only an exception from `work`, and the engine throws none.
    api.KernelContext_ParallelFor(static_cast<OrtKernelContext*>(context), work, size_t(count), 0, argument);
}

}  // namespace

template <size_t most>
void Call::Given<most>::add(Memory memory) {
    const auto same = [&](Memory known) { return known.start == memory.start && known.bytes == memory.bytes; };
    if (std::any_of(memories, memories + count, same)) return;
    if (count == most) throw Error{ort::fail, "an operator has more tensors than Call allows"};
    memories[count++] = memory;
}

template <size_t most>
bool Call::Given<most>::overlap(Memory other) const {
    const std::less<> before;
    return other.bytes > 0 && std::any_of(memories, memories + count, [&](Memory own) {
        return before(own.start, other.start + other.bytes) && before(other.start, own.start + own.bytes);
    });
}

Call::Call(OrtKernelContext* context, const std::vector<Input>& inputs, int threads)
    : context_(context), declared_(inputs), lender_{lend, context, true}, threads_{threads, &lender_, nullptr} {}

Tensor Call::input(size_t index) const {
    size_t count;
    const OrtValue* value = nullptr;
    check(api.KernelContext_GetInputCount(context_, &count));
    if (index < count) check(api.KernelContext_GetInput(context_, index, &value));
    Tensor tensor = read_tensor(value, declared_[index]);
    if (!tensor.present) return tensor;

    const Memory memory{bytes(tensor.data), tensor.size_in_bytes()};
    if (!outputs_.overlap(memory)) inputs_.add(memory);
    else tensor.data = std::memcpy(new_copy(memory.bytes, {}), memory.start, size_t(memory.bytes));
    return tensor;
}

float* Call::output(size_t index, const Dims& dims) const {
    size_t count;
    OrtValue* value = nullptr;
    check(api.KernelContext_GetOutputCount(context_, &count));
    if (index < count) check(api.KernelContext_GetOutput(context_, index, dims.data(), dims.size(), &value));
    if (!value) return nullptr;

    void* data;
    check(api.GetTensorMutableData(value, &data));
    Memory memory{bytes(data), item};
    for (const int64_t length : dims) memory.bytes = times(memory.bytes, length);
    if (!inputs_.overlap(memory)) outputs_.add(memory);
    else data = new_copy(memory.bytes, memory);
    return static_cast<float*>(data);
}

void Call::finish() const {
    for (const Copy& copy : copies_) std::copy_n(copy.block.get(), copy.destination.bytes, copy.destination.start);
}

char* Call::new_copy(Size bytes, Memory destination) const {
    Block block = new_block(bytes);
    need_memory(block != nullptr);
    return copies_.emplace_back(Copy{std::move(block), destination}).block.get();
}

}  // namespace operators
