// Shares activations and softmax among as many threads as the work is worth.
#include "_engine/rows.h"

namespace pointwise {
namespace {

constexpr Size task_elements = 32768;

// The multiply-adds that take as long as one element does.
constexpr double cheap_work = 5, transcendental_work = 16, softmax_work = 24;

double work_of(const Activation& f) {
    const bool cheap =
        f.kind == ACT_RELU || f.kind == ACT_ABS || f.kind == ACT_LEAKY_RELU || f.kind == ACT_HARD_SIGMOID;
    return cheap ? cheap_work : transcendental_work;
}

// Covers the arrays with calls of part(offset in bytes, elements).
template <class Part>
int in_parts(const Backend& backend, Size count, double work_each, const Threads* threads, Part part) {
    if (count <= task_elements) {
        part(0, count);
        return MP_OK;
    }
    const double work = work_each * double(count);
    ScopedTeam team(threads, work);
    run_tasks(team, divide_up(count, task_elements), [&](Size index, int) {
        const Size first = index * task_elements;
        part(first * backend.kernels->itemsize, std::min(task_elements, count - first));
    });
    return status_of(team);
}

}  // namespace
}  // namespace pointwise

int mp_activation_forward(const Backend* backend, const Activation* f, const void* x, void* y, Size count,
                          const Threads* threads) {
    return pointwise::in_parts(*backend, count, pointwise::work_of(*f), threads, [&](Size at, Size elements) {
        backend->kernels->activations->forward(f, backend->math, bytes_on(x, at), bytes_on(y, at), elements);
    });
}

int mp_activation_forward_rows(const Backend* backend, const Activation* f, Rows x, Rows y, Size rows, Size length,
                               const Threads* threads) {
    const Size item = backend->kernels->itemsize, row_bytes = length * item;
    if (length == 0) return MP_OK;
    return pointwise::in_parts(*backend, rows * length, pointwise::work_of(*f), threads, [&](Size at, Size elements) {
        for (Size row = at / row_bytes, offset = at % row_bytes; elements > 0; ++row, offset = 0) {
            const Size count = std::min(elements, (row_bytes - offset) / item);
            backend->kernels->activations->forward(f, backend->math, row_at(x, row) + offset, row_at(y, row) + offset,
                                                   count);
            elements -= count;
        }
    });
}

int mp_activation_backward(const Backend* backend, const Activation* f, const void* x, const void* y, const void* dy,
                           void* dx, Size count, const Threads* threads) {
    const bool from_output = y && (f->kind == ACT_TANH || f->kind == ACT_SIGMOID);
    const double work_each = from_output ? pointwise::cheap_work : pointwise::work_of(*f);
    return pointwise::in_parts(*backend, count, work_each, threads, [&](Size at, Size elements) {
        backend->kernels->activations->backward(f, backend->math, bytes_on(x, at), bytes_on(y, at), bytes_on(dy, at),
                                                bytes_on(dx, at), elements);
    });
}

int mp_softmax(const Backend* backend, const SoftmaxDescription* description, const void* x, const void* dy, void* out,
               const Threads* threads) {
    const auto [outer, length, inner, form] = *description;
    if (outer == 0 || length == 0 || inner == 0) return MP_OK;
    const SoftmaxKernels& kernels = *backend->kernels->softmax;
    const Softmax softmax{length, inner, form, backend->math, x, dy, out};
    // Strided lines share cache lines with their neighbours, so they go to a task 16 at a time.
    const Size lines = outer * inner;
    const Size lines_each = round_up(divide_up(pointwise::task_elements, length), inner == 1 ? 1 : 16);
    const Size tasks = divide_up(lines, lines_each), scratch_bytes = Size(kernels.scratch_bytes(&softmax));
    const double work = pointwise::softmax_work * double(lines) * double(length);

    ScopedTeam team(threads, work);
    const Block scratch = new_block(std::min<Size>(team.size, tasks), scratch_bytes);
    if (!scratch) return MP_NO_MEMORY;
    run_tasks(team, tasks, [&](Size index, int thread) {
        const Size first = index * lines_each;
        kernels.run(&softmax, first, std::min(first + lines_each, lines), scratch.get() + thread * scratch_bytes);
    });
    return status_of(team);
}
