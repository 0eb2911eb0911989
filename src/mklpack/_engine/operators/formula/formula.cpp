// Runs a formula row by row. A step has either one number for a row, or a whole row, which it makes a block at a time.
//
// A mean needs all of its operand before any later step can begin. So it has a pass of its own over the row, and the
// steps before it are computed again in later passes.
#include <array>
#include <cstdint>

#include "_engine/kernels/formula/table.h"
#include "_engine/rows.h"

namespace formula {
namespace {

constexpr Size block_values = 512;  // a few blocks fit the L1 cache
constexpr Size task_values = 16384;
constexpr double step_work = 4, transcendental_work = 16;  // the multiply-adds that take as long as one value does

using Sizes = std::array<Size, 3>;
using StepSet = uint64_t;
static_assert(FORMULA_MOST_STEPS <= 64);

int operands_of(const FormulaStep& step) {
    if (step.kind == FORMULA_INPUT || step.kind == FORMULA_CONSTANT) return 0;
    return step.kind >= FORMULA_ADD && step.kind <= FORMULA_DIVIDE ? 2 : 1;
}

// A formula with the inputs of one call.
class Plan {
public:
    Plan(const FormulaDescription& description, const FormulaInput* given)
        : steps(description.steps), count(description.count) {
        for (int i = 0; i < count; ++i) {
            if (steps[i].kind == FORMULA_INPUT) inputs[i] = given[steps[i].first];
            has_means |= steps[i].kind == FORMULA_MEAN;
        }
    }

    const Sizes& result() const { return sizes[count - 1]; }
    bool is_number(int step) const { return sizes[step][2] == 1; }

    // False if the operands of some step do not broadcast.
    bool find_sizes() {
        for (int i = 0; i < count; ++i) {
            const FormulaStep& step = steps[i];
            Sizes& own = sizes[i] = operands_of(step) ? sizes[step.first] : Sizes{1, 1, 1};
            if (step.kind == FORMULA_INPUT) std::copy_n(inputs[i].sizes, 3, own.begin());
            if (step.kind == FORMULA_MEAN) own[2] = 1;
            for (size_t axis = 0; axis < 3 && operands_of(step) == 2; ++axis) {
                const Size other = sizes[step.second][axis];
                if (own[axis] == 1) own[axis] = other;
                else if (other != 1 && other != own[axis]) return false;
            }
        }
        return true;
    }

    // Makes the last two axes one, if every input allows it: long rows are the quickest.
    void join_axes() {
        const Size rows = result()[1], length = result()[2];
        for (int i = 0; i < count; ++i) {
            if (steps[i].kind != FORMULA_INPUT || (sizes[i][1] == 1 && sizes[i][2] == 1)) continue;
            const bool contiguous = rows == 1 || inputs[i].strides[1] == length * Size(sizeof(float));
            if (sizes[i][1] != rows || sizes[i][2] != length || !contiguous) return;
        }
        for (int i = 0; i < count; ++i) {
            if (steps[i].kind != FORMULA_INPUT) continue;
            inputs[i] = {inputs[i].data, {1, sizes[i][0], sizes[i][1] * sizes[i][2]}, {0, inputs[i].strides[0]}};
        }
        find_sizes();
    }

    // Finds the steps of each pass, and gives each a block of scratch that no step before it still needs.
    void schedule() {
        int last_reader[FORMULA_MOST_STEPS] = {}, busy_until[FORMULA_MOST_STEPS] = {};
        for (int i = 0; i < count; ++i) {
            const int operands[] = {steps[i].first, steps[i].second};
            passes[i] = is_number(i) ? 0 : StepSet(1) << i;
            for (int j = 0; j < operands_of(steps[i]); ++j) {
                last_reader[operands[j]] = i;
                if (!is_number(i)) passes[i] |= passes[operands[j]];
            }
        }
        for (int i = 0; i < count; ++i) {
            if (is_number(i) || !operands_of(steps[i])) continue;
            for (blocks[i] = 0; busy_until[blocks[i]] >= i;) ++blocks[i];
            busy_until[blocks[i]] = last_reader[i];
            block_count = std::max(block_count, blocks[i] + 1);
            const bool transcendental = steps[i].kind == FORMULA_ACTIVATE || steps[i].kind == FORMULA_SINE;
            work_each += transcendental ? transcendental_work : step_work;
        }
    }

    const FormulaStep* const steps;
    const int count;
    bool has_means = false;
    int block_count = 1;
    double work_each = step_work;
    // By step:
    FormulaInput inputs[FORMULA_MOST_STEPS];
    Sizes sizes[FORMULA_MOST_STEPS];
    StepSet passes[FORMULA_MOST_STEPS];  // the steps with whole rows that it takes to make its row
    int blocks[FORMULA_MOST_STEPS];
};

// One thread's way through some rows.
class Runner {
public:
    Runner(const Backend& backend, const Plan& plan, float* scratch)
        : backend_(backend), kernels_(*backend.kernels->formula), plan_(plan), scratch_(scratch) {}

    // Writes the values [first, end) of one row of the result, which begins at y.
    void run(Size row, Size first, Size end, float* y) {
        const Size outer = row / plan_.result()[1], inner = row % plan_.result()[1];
        for (int i = 0; i < plan_.count; ++i) {
            const FormulaStep& step = plan_.steps[i];
            if (step.kind == FORMULA_INPUT) {
                const FormulaInput& input = plan_.inputs[i];
                const Size offset = (input.sizes[0] > 1 ? outer * input.strides[0] : 0) +
                                    (input.sizes[1] > 1 ? inner * input.strides[1] : 0);
                values_[i] = rows_[i] = reinterpret_cast<const float*>(input.data + offset);
            } else if (plan_.is_number(i)) {
                values_[i] = &numbers_[i];
                if (step.kind == FORMULA_CONSTANT) numbers_[i] = step.constant;
                else if (step.kind == FORMULA_MEAN) numbers_[i] = mean(step.first);
                else compute(step, &numbers_[i], 1);
            }
        }
        const int last = plan_.count - 1;
        for (Size at = first; at < end; at += block_values) {
            const Size count = std::min(block_values, end - at);
            const float* made = make_block(last, at, count, y + at);
            if (made != y + at) std::copy_n(made, count, y + at);
        }
    }

private:
    float mean(int operand) {
        const Size length = plan_.sizes[operand][2];
        double total = 0;
        for (Size at = 0; at < length; at += block_values) {
            const Size count = std::min(block_values, length - at);
            total += kernels_.sum(make_block(operand, at, count, nullptr), count);
        }
        return length == 0 ? 0.f : float(total / double(length));
    }

    // Returns where `count` values of a step's row are. If they must be computed, that is at `to`, unless it is NULL.
    const float* make_block(int wanted, Size at, Size count, float* to) {
        for (StepSet left = plan_.passes[wanted]; left; left &= left - 1) {
            const int i = __builtin_ctzll(left);
            if (plan_.steps[i].kind == FORMULA_INPUT) {
                values_[i] = rows_[i] + at;
            } else {
                float* block = i == wanted && to ? to : scratch_ + plan_.blocks[i] * block_values;
                compute(plan_.steps[i], block, count);
                values_[i] = block;
            }
        }
        return values_[wanted];
    }

    void compute(const FormulaStep& step, float* to, Size count) const {
        const float* x = values_[step.first];
        if (step.kind == FORMULA_SINE) return kernels_.sine(x, to, count);
        if (step.kind == FORMULA_ACTIVATE)
            return backend_.kernels->activations->forward(&step.activation, backend_.math, x, to, count);
        const Arithmetic arithmetic = kernels_.arithmetic[step.kind - FORMULA_ADD];
        arithmetic(x, plan_.is_number(step.first), values_[step.second], plan_.is_number(step.second), to, count);
    }

    const Backend& backend_;
    const FormulaKernels& kernels_;
    const Plan& plan_;
    float* const scratch_;
    // By step: where an input's row begins, where the present block or the number is, and that number.
    const float *rows_[FORMULA_MOST_STEPS], *values_[FORMULA_MOST_STEPS];
    float numbers_[FORMULA_MOST_STEPS];
};

}  // namespace
}  // namespace formula

int mp_formula_sizes(const FormulaDescription* description, const FormulaInput* inputs, Size* sizes) {
    formula::Plan plan(*description, inputs);
    if (!plan.find_sizes()) return 0;
    std::copy_n(plan.result().begin(), 3, sizes);
    return 1;
}

int mp_formula_forward(const Backend* backend, const FormulaDescription* description, const FormulaInput* inputs,
                       float* y, const Threads* threads) {
    formula::Plan plan(*description, inputs);
    plan.find_sizes();
    for (int times = 0; times < 2 && !plan.has_means; ++times) plan.join_axes();
    plan.schedule();
    const Size rows = plan.result()[0] * plan.result()[1], length = plan.result()[2];
    if (rows == 0 || length == 0) return MP_OK;

    // A task has several short rows, or a piece of a long one.
    const Size piece = plan.has_means ? length : std::min(length, formula::task_values);
    const Size pieces = divide_up(length, piece), rows_each = divide_up(formula::task_values, length);
    const Size tasks = divide_up(rows, rows_each) * pieces, scratch_values = plan.block_count * formula::block_values;
    const double work = plan.work_each * double(rows) * double(length);
    ScopedTeam team(threads, tasks == 1 ? 1 : threads_for_product(threads, work), false, work);
    const Block scratch = new_block(team.size * scratch_values, sizeof(float));
    if (!scratch) return MP_NO_MEMORY;

    run_tasks(team, tasks, [&](Size index, int thread) {
        formula::Runner runner(*backend, plan, reinterpret_cast<float*>(scratch.get()) + thread * scratch_values);
        const Size first_row = index / pieces * rows_each, first = index % pieces * piece;
        for (Size row = first_row; row < std::min(rows, first_row + rows_each); ++row)
            runner.run(row, first, std::min(length, first + piece), y + row * length);
    });
    return status_of(team);
}
