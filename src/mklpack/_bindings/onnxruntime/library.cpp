// The entry that ONNX Runtime calls when it loads this library, and its way into each operator.
#include <exception>

#include "_bindings/onnxruntime/node.h"

namespace operators {
namespace {

constexpr char domain_name[] = "ai.mklpack";

struct Registered {
    ort::CustomOp table;
    const Operator* definition;
};

struct Node {
    const Operator& definition;
    int threads;
    std::unique_ptr<Kernel> kernel;
};

const Operator& definition(const OrtCustomOp* op) { return *reinterpret_cast<const Registered*>(op)->definition; }

template <class Action>
OrtStatus* reporting(Action action) noexcept {
    try {
        action();
        return nullptr;
    } catch (const Error& error) {
        return api.CreateStatus(error.code, error.message.c_str());
    } catch (const std::exception& error) {
        return api.CreateStatus(ort::runtime_exception, error.what());
    }
}

ort::CustomOp table() {
    using Op = const OrtCustomOp*;
    ort::CustomOp t{};
    t.version = ort::version;
    t.GetName = [](Op op) { return definition(op).name; };
    t.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
    t.GetInputTypeCount = [](Op op) { return definition(op).inputs.size(); };
    t.GetInputType = [](Op op, size_t i) { return definition(op).inputs[i].type; };
    t.GetInputCharacteristic = [](Op op, size_t i) { return definition(op).inputs[i].presence; };
    t.GetInputMemoryType = [](Op, size_t) { return ort::default_memory; };
    t.GetOutputTypeCount = [](Op op) { return definition(op).outputs; };
    t.GetOutputType = [](Op, size_t) { return ort::float32; };
    t.GetOutputCharacteristic = [](Op op, size_t) {
        return definition(op).outputs > 1 ? ort::optional : ort::required;
    };
    t.CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** node) {
        return reporting([&] {
            const Attributes attributes(info);
            *node = new Node{definition(op), int(attributes.integer("threads", 1, TEAM_MOST_THREADS)),
                             definition(op).make(attributes)};
        });
    };
    t.KernelComputeV2 = [](void* made, OrtKernelContext* context) {
        const Node& node = *static_cast<Node*>(made);
        return reporting([&] { node.kernel->compute(Call(context, node.definition.inputs, node.threads)); });
    };
    t.KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
    return t;
}

bool read_entries(const void* entries) {
#define MKLPACK_READ(place, name, Result, parameters) api.name = static_cast<const decltype(api.name)*>(entries)[place];
    MKLPACK_ORT_ENTRIES(MKLPACK_READ)
    return true;
}

// Sessions keep pointers to the domain and its tables, so they last as long as the process.
OrtCustomOpDomain* make_domain() {
    static const Registered all[] = {
        {table(), &recurrent}, {table(), &cell}, {table(), &dense}, {table(), &convolution}};
    OrtCustomOpDomain* domain;
    check(api.CreateCustomOpDomain(domain_name, &domain));
    for (const Registered& each : all)
        check(api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&each)));
    return domain;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                                const ort::ApiBase* base) {
    const OrtApi* entries = base->GetApi(ort::version);
    if (!entries) {
        const auto create_status = *reinterpret_cast<const decltype(api.CreateStatus)*>(base->GetApi(1));
        return create_status(ort::fail, "mklpack's operators need a newer ONNX Runtime");
    }
    [[maybe_unused]] static const bool read = read_entries(entries);
    return reporting([&] {
        static OrtCustomOpDomain* const domain = make_domain();
        check(api.AddCustomOpDomain(options, domain));
    });
}

}  // namespace operators
