// The backward pass of a stack.
//
// Each round goes down the layers. In a layer, the lanes run back through time. While a chunk's gradients are in cache,
// they add them to the totals of the biases and gains, and multiply them by W_ih. Then all threads add up the gradients
// of the matrices.
#include "_engine/operators/dense/sums.h"
#include "_engine/operators/recurrent/driver.h"

namespace {

constexpr int derived_fields = TAPE_FIELDS - TAPE_KEPT;

auto gradients_of(const Cell& cell) {
    struct {
        const Gradient *first, *last;
        const Gradient* begin() const { return first; }
        const Gradient* end() const { return last; }
    } all{cell.gradients, cell.gradients + cell.gradient_count};
    return all;
}

// What is derived for a round's rows: for each direction its fields, and dx of the even and the odd layers.
class Derived {
public:
    Derived(const RecurrentStack& stack, Size rows, bool wants_dx) : matrices_(2 * (derived_fields + 2)) {
        const Size layers = stack.options.layers, first = wants_dx ? stack.options.inputs : 0;
        const Size dx[] = {std::max(first, layers > 2 ? stack.features(1) : 0), layers > 1 ? stack.features(1) : 0};
        for (Size direction = 0; direction < stack.directions; ++direction) {
            for (int i = 0; i < derived_fields + 2; ++i) {
                const Size width =
                    i < derived_fields ? stack.cell(layers - 1).widths[TAPE_KEPT + i] : dx[i - derived_fields];
                matrices_.allocate(direction * (derived_fields + 2) + i, rows, width * stack.itemsize);
            }
        }
    }

    bool failed() const { return matrices_.failed; }
    Rows field(Size direction, int which) const {
        return matrices_[direction * (derived_fields + 2) + which - TAPE_KEPT];
    }
    Rows dx(Size direction, Size layer) const { return field(direction, TAPE_FIELDS + int(layer & 1)); }

private:
    Matrices matrices_;
};

// The running totals of a layer's GRADIENT_SUMs, one after another, for each lane and direction.
class Totals {
public:
    Totals(const RecurrentStack& stack, Size lanes) : lanes_(lanes), directions_(stack.directions) {
        for (const Gradient& g : gradients_of(stack.cells[1])) columns_ += g.kind == GRADIENT_SUM ? g.count : 0;
        columns_ = round_up(columns_, column_unit);
        memory_ = new_block(lanes * directions_, columns_ * Size(sizeof(double)));
    }

    bool failed() const { return !memory_; }
    double* of(Size lane, Size direction) const {
        return reinterpret_cast<double*>(memory_.get()) + (lane * directions_ + direction) * columns_;
    }
    void clear() const { std::fill(of(0, 0), of(lanes_, 0), 0.0); }
    // Adds the others to those of lane 0.
    void gather() const {
        double* const first = of(0, 0);
        for (Size lane = 1; lane < lanes_; ++lane)
            std::transform(first, of(1, 0), of(lane, 0), first, std::plus<>());
    }

private:
    Size lanes_, directions_, columns_ = 0;
    Block memory_;
};

struct BackwardScratch {
    Carver carver;
    Carried carried;
    Transient transient;
    Place dy;

    BackwardScratch(const RecurrentStack& stack, const Plan& plan)
        : carried(carver, stack.strides[BACKWARD], plan.group),
          transient(carver, stack.strides[BACKWARD], plan.group, 0, 0),
          dy(carver.carve(plan.chunk_rows, stack.strides[BACKWARD][STEP_INPUT])) {}
};

// One sweep of one group.
struct BackwardRunner {
    const RecurrentStack& stack;
    const Sweeps& sweeps;
    const Plan& plan;
    const RecurrentGradients& call;
    const RecurrentTape& tape;
    const Derived& derived;
    const Group& group;
    const BackwardScratch& scratch;
    char* const base;
    double* const totals;
    const Size layer, direction;
    const Size index = layer * stack.directions + direction, item = stack.itemsize;
    const bool descending = !(direction || stack.options.reverse), masked = tape.dropout.recurrent > 0;
    const Cell& cell = stack.cell(layer);
    const Sweep& sweep = sweeps[index];
    const Rows dh = scratch.carried.h.in(base), dc = scratch.carried.c.in(base), mask = scratch.carried.mask.in(base);
    const Rows operands[2] = {scratch.carried.operands[0].in(base), scratch.carried.operands[1].in(base)};

    void load_states(Range ranks) const {
        for (Size rank = ranks.first; rank < ranks.end; ++rank) {
            copy_row(row_at(dh, rank), group.at(call.final[0], rank, index), stack.outputs * item);
            if (cell.has_c)
                copy_row(row_at(dc, rank), group.at(call.final[1], rank, index), stack.options.hidden * item);
            for (const Rows& operand : operands) copy_row(row_at(operand, rank), nullptr, operand.stride);
            if (masked) {
                stack.kernels().drop(nullptr, tape.dropout.recurrent_key(index, group.sequence(rank)),
                                     tape.dropout.recurrent, 0, stack.outputs, row_at(mask, rank));
            }
        }
    }

    // A chunk's rows of the gradient of this sweep's output: the caller's, or the sum of what the layer above sent.
    Rows fetch_dy(Crew& crew, const Span& chunk) const {
        const bool top = layer == stack.options.layers - 1, drops = tape.dropout.between_layers > 0;
        if (top && !call.dy.data) return {};
        const Size width = stack.outputs * item;
        const auto above = [&](Size d) {
            return submatrix(derived.dx(d, layer + 1), group.round_row + chunk.row, direction * width);
        };
        if (!top && !drops && stack.directions == 1) return above(0);
        crew.share([&](int part) {
            group.each_row(
                chunk, descending, Range(chunk.rows, part, crew.size()), [&](Size row, Size rank, Size time) {
                    char* dy = row_at(scratch.dy.in(base), row);
                    if (top) return copy_row(dy, group.at(call.dy, rank, time, direction), width);
                    if (stack.directions == 2)
                        stack.kernels().add(row_at(above(0), row), row_at(above(1), row), stack.outputs, dy);
                    if (drops) {
                        stack.kernels().drop(stack.directions == 2 ? dy : row_at(above(0), row),
                                             tape.dropout.output_key(layer, group.sequence(rank), time),
                                             tape.dropout.between_layers, direction * stack.outputs, stack.outputs, dy);
                    }
                });
        });
        return scratch.dy.in(base);
    }

    void add_to_totals(const Rows* fields, Size rows, Size part, Size parts) const {
        double* total = totals;
        for (const Gradient& g : gradients_of(cell)) {
            if (g.kind != GRADIENT_SUM) continue;
            const Range units(divide_up(g.count, column_unit), part, parts);
            const Size first = units.first * column_unit, count = std::min(units.end * column_unit, g.count) - first;
            const Rows left = submatrix(fields[g.left], 0, (g.left_first + first) * item);
            const Rows whole_right = g.right == TAPE_NONE ? Rows{} : fields[g.right];
            const Rows right = submatrix(whole_right, 0, (g.right_first + first) * item);
            if (count > 0) stack.backend.kernels->column_sums(left, right, rows, count, total + first);
            total += g.count;
        }
    }

    void run_chunk(Crew& crew, const Span& chunk) const {
        Rows fields[TAPE_FIELDS], moving[TAPE_FIELDS];
        for (int field = 0; field < TAPE_FIELDS; ++field) {
            moving[field] = fields[field] =
                field < TAPE_KEPT ? submatrix(tape.field(stack, index, field), group.tape_row + chunk.row)
                                  : submatrix(derived.field(direction, field), group.round_row + chunk.row);
        }
        const TimeLoop loop{stack, cell, sweep, group, BACKWARD, descending, false, masked, scratch.carried, base,
                            scratch.transient, base, nullptr,
                            tape.resets ? tape.resets.get() + group.tape_row : nullptr};
        loop.run(crew, chunk, fetch_dy(crew, chunk), {}, {}, moving);
        if (call.parameters) crew.share([&](int part) { add_to_totals(fields, chunk.rows, part, crew.size()); });
        const Stage& finish = cell.finish_input_backward;
        const Step whole{&sweep.constants, {}, fields, 2};
        if (finish.pointwise) run_on_rows(crew, &finish, &finish + 1, whole, chunk.rows, stack.options.hidden);
        if (!sweep.input.k || !(layer || call.dx.data)) return;
        const Rows dx = submatrix(derived.dx(direction, layer), group.round_row + chunk.row);
        crew.share([&](int part) {
            // A narrow input has too few blocks to go round.
            const bool by_rows = sweep.input.blocks < crew.size();
            const Range rows(chunk.rows, by_rows ? part : 0, by_rows ? crew.size() : 1);
            if (!rows.size()) return;
            multiply_blocks(sweep.input,
                            {rows.size(), submatrix(fields[TAPE_DZ], rows.first), submatrix(dx, rows.first), nullptr,
                             false, false, true, nullptr, nullptr},
                            Range(sweep.input.blocks, by_rows ? 0 : part, by_rows ? 1 : crew.size()));
        });
    }

    // What a sequence's last step handed on still has to pass through W_hh.
    void store_states(Crew& crew) const {
        const Matrix& matrix = sweep.matrices[cell.backward.stages[0].matrix];
        const Rows product = scratch.transient.product.in(base);
        if (call.initial[0].data) {
            if (!descending) {
                crew.share([&](int part) {
                    const Range ranks(group.count, part, crew.size());
                    for (Size rank = ranks.first; rank < ranks.end; ++rank)
                        if (group.length(rank) % 2 == 0)
                            copy_row(row_at(operands[1], rank), row_at(operands[0], rank), operands[0].stride);
                });
            }
            crew.share([&](int part) {
                multiply_blocks(matrix,
                                {group.count, operands[1], product, nullptr, false, false, true, nullptr, nullptr},
                                Range(matrix.blocks, part, crew.size()));
            });
        }
        crew.share([&](int part) {
            const Range ranks(group.count, part, crew.size());
            for (Size rank = ranks.first; rank < ranks.end; ++rank) {
                if (cell.has_c && call.initial[1].data)
                    copy_row(group.at(call.initial[1], rank, index), row_at(dc, rank), stack.options.hidden * item);
                if (!call.initial[0].data) continue;
                char *total = row_at(dh, rank), *through = row_at(product, rank);
                if (masked) stack.kernels().scale(through, row_at(mask, rank), stack.outputs, through);
                if (group.length(rank)) stack.kernels().add(total, through, stack.outputs, total);
                copy_row(group.at(call.initial[0], rank, index), total, stack.outputs * item);
            }
        });
    }

    void run(Crew& crew) const {
        crew.share([&](int part) { load_states(Range(group.count, part, crew.size())); });
        for (Span rest = group.all(descending); rest.steps;) {
            run_chunk(crew, group.take(rest, plan.chunk_rows, descending));
            if (rest.steps && crew.stopped()) return;
        }
        store_states(crew);
    }
};

int add_parameter_gradients(const RecurrentStack& stack, const RecurrentGradients& call, const RecurrentTape& tape,
                            const Derived& derived, const Totals& totals, Size layer, Size tape_row, Size rows,
                            bool accumulate, Team& team) {
    const Cell& cell = stack.cell(layer);
    const Size item = stack.itemsize;
    Sum sums[2 * MOST_GRADIENTS];
    Size count = 0;
    totals.gather();
    for (Size direction = 0; direction < stack.directions; ++direction) {
        const auto field = [&](int which) {
            return which < TAPE_KEPT
                       ? submatrix(tape.field(stack, layer * stack.directions + direction, which), tape_row)
                       : derived.field(direction, which);
        };
        const double* total = totals.of(0, direction);
        for (const Gradient& g : gradients_of(cell)) {
            const Size inputs = g.kind == GRADIENT_OUTER ? cell.shapes[g.parameter].columns : 1;
            const auto place = [&](int parameter) {
                return static_cast<char*>(call.parameters[stack.array_index(layer, direction, parameter)]) +
                       g.first * inputs * item;
            };
            char* const out = place(g.parameter);
            if (g.kind == GRADIENT_SUM) store_totals(total, g.count, item, accumulate, out), total += g.count;
            else if (g.kind == GRADIENT_COPY) copy_row(out, place(BIAS_IH), g.count * item);
            else
                sums[count++] = {field(g.left), cell.widths[g.left], g.left_first, g.count, field(g.right), inputs, out,
                                 nullptr};
        }
    }
    return sum_gradients(stack.backend, sums, count, rows, accumulate, team);
}

// Gives the caller one member's part of a group's dx.
void store_dx(const RecurrentStack& stack, const Series& dx, const Derived& derived, const Group& group, Size part,
              Size parts) {
    const Size features = stack.features(0);
    const auto source = [&](Size direction, Size row) {
        return row_at(stack.options.inputs ? derived.dx(direction, 0) : derived.field(direction, TAPE_DZ),
                      group.round_row + row);
    };
    group.each_row(group.all(false), false, Range(group.rows, part, parts), [&](Size row, Size rank, Size time) {
        if (stack.directions == 2)
            stack.kernels().add(source(0, row), source(1, row), features, group.at(dx, rank, time));
        else
            copy_row(group.at(dx, rank, time), source(0, row), features * stack.itemsize);
    });
    group.zero_padding(dx, Range(group.count, part, parts), 0, features * stack.itemsize);
}

}  // namespace

int mp_recurrent_backward(const RecurrentWeights* weights, const RecurrentTape* tape, const RecurrentGradients* call,
                          const Threads* threads) {
    const RecurrentStack& stack = *weights->stack;
    Workload workload = tape->schedule.workload;
    workload.lanes = tape->lanes;
    Driver driver(*weights, BACKWARD, tape->schedule, workload, threads, true);
    const Plan& plan = driver.plan;
    const BackwardScratch layout(stack, plan);
    if (const int status = driver.reserve(layout.carver.used)) return status;
    const Derived derived(stack, driver.round_rows(), call->dx.data);
    const Totals totals(stack, plan.lanes);
    if (derived.failed() || totals.failed()) return MP_NO_MEMORY;
    const auto add_gradients = [&](Size layer, Size tape_row, Size rows, bool accumulate) {
        return call->parameters ? add_parameter_gradients(stack, *call, *tape, derived, totals, layer, tape_row, rows,
                                                          accumulate, driver.team)
                                : MP_OK;
    };

    // An empty batch has no round, and its gradients are zeros.
    for (Size layer = 0; !workload.sequences && layer < stack.options.layers; ++layer) {
        totals.clear();
        if (const int status = add_gradients(layer, 0, 0, false)) return status;
    }

    return driver.each_round([&](Size first_rank, Size rows) {
        for (Size layer = stack.options.layers - 1; layer >= 0; --layer) {
            totals.clear();
            driver.each_crew([&](Assignment& job) {
                for (Size direction = job.first_direction; direction < job.end_direction; ++direction) {
                    BackwardRunner{stack, *driver.sweeps, plan, *call, *tape, derived, job.group, layout, job.scratch,
                                   totals.of(&job.group - driver.groups, direction), layer, direction}
                        .run(job.crew);
                }
            });
            if (const int status = add_gradients(layer, driver.groups[0].tape_row, rows, first_rank > 0)) return status;
        }
        const Size parts = plan.workers() / plan.lanes;
        if (call->dx.data) {
            run_tasks(driver.team, plan.workers(), [&](Size task, int) {
                store_dx(stack, call->dx, derived, driver.groups[task / parts], task % parts, parts);
            });
        }
        return int(MP_OK);
    });
}
