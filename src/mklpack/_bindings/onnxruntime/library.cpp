// The entry that ONNX Runtime calls when it loads this library, and its way into each operator.
#include <exception>

#include "_bindings/onnxruntime/node.h"
#include "_bindings/onnxruntime/registry.h"
#include "_engine/system/system.h"

namespace operators {
namespace {

constexpr char domain_name[] = "ai.mklpack";
constexpr const Operator* all_operators[] = {&recurrent, &cell, &cell_loop, &dense, &convolution, &formula, &guard};

struct Registered {
    ort::CustomOp table;
    const Operator* definition;
};

// What ONNX Runtime keeps for one node.
struct Instance {
    const Operator& definition;
    std::shared_ptr<Session> session;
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
    t.GetVariadicInputMinArity = [](Op) { return 1; };
    t.GetVariadicInputHomogeneity = [](Op) { return 0; };
    t.GetOutputTypeCount = [](Op op) { return definition(op).outputs; };
    t.GetOutputType = [](Op, size_t) { return ort::float32; };
    t.GetOutputCharacteristic = [](Op op, size_t) {
        return definition(op).outputs > 1 ? ort::optional : ort::required;
    };
    t.CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** made) {
        return reporting([&] {
            const std::shared_ptr<Session> session = Session::of(info);
            *made = new Instance{definition(op), session, definition(op).make(Node(definition(op), info, *session))};
        });
    };
    t.KernelComputeV2 = [](void* made, OrtKernelContext* context) {
        const Instance& instance = *static_cast<Instance*>(made);
        return reporting([&] {
            const Call call(context, instance.definition.inputs, instance.session->threads(context));
            instance.kernel->compute(call);
            call.finish();
        });
    };
    t.KernelDestroy = [](void* made) { delete static_cast<Instance*>(made); };
    return t;
}

void read_entries(const void* entries) {
#define MKLPACK_READ(place, name, Result, parameters) api.name = static_cast<const decltype(api.name)*>(entries)[place];
    MKLPACK_ORT_ENTRIES(MKLPACK_READ)
}

// Sessions keep pointers to the domain and its tables, so they last as long as the process.
OrtCustomOpDomain* make_domain() {
    OrtCustomOpDomain* domain;
    check(api.CreateCustomOpDomain(domain_name, &domain));
    for (const Operator* each : all_operators)
        check(api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(new Registered{table(), each})));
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
    mp_keep_loaded(domain_name);  // sessions may outlive the options that loaded this library
    static OrtCustomOpDomain* domain = nullptr;
    return reporting([&] {
        const std::lock_guard<std::mutex> lock(library_mutex());
        if (!domain) {
            read_entries(entries);
            domain = make_domain();
        }
        check(api.AddCustomOpDomain(options, domain));
    });
}

}  // namespace operators
