// The forward pass of a stack: inference, a stream's steps, and with a tape, training.
//
// A group goes through the layers a slab at a time, so that what lies between them does not grow with the steps. In a
// bidirectional stack the slab has to be all the steps, and the directions meet after each layer.
#include <new>

#include "_engine/operators/recurrent/driver.h"

namespace {

constexpr Size stream_rows = 24;  // a chunk, in scratch that is kept: a process may hold thousands

// A crew's scratch. The layers share all but their state, unless they run at once, as a pipeline.
struct ForwardScratch {
    Carver state, work;
    Carried carried;
    Transient transient;
    Place gathered, narrowed, cells;
    Place projected[2], output[2];  // in a pipeline, what a station hands on alternates between two buffers
    Size state_step, work_step;     // from one layer's to the next's
    Size work_start, bytes;

    ForwardScratch(const RecurrentStack& stack, const Plan& plan)
        : carried(state, stack.strides[FORWARD], plan.group),
          transient(work, stack.strides[FORWARD], plan.group, plan.pipelined ? 1 : plan.crew, stack.narrowed_operand) {
        const Size* strides = stack.strides[FORWARD];
        const Size rows = plan.chunk_rows, later_layers = stack.options.layers - 1;
        gathered = work.carve(rows, stride_for(stack.options.inputs * stack.itemsize));
        narrowed = work.carve(rows, stack.narrowed_input);
        for (int i = 0; i <= plan.pipelined; ++i) {
            projected[i] = work.carve(rows, strides[STEP_INPUT]);
            output[i] = work.carve(stack.directions == 1 ? plan.slab_rows : rows, strides[STEP_OUTPUT]);
        }
        cells = work.carve(rows, strides[STEP_CELLS]);
        state_step = stack.directions == 1 ? state.used : 0, work_step = plan.pipelined ? work.used : 0;
        work_start = state.used + later_layers * state_step;
        bytes = work_start + work.used + later_layers * work_step;
    }
};

// Some steps on their way through the layers.
struct Slab {
    Span span;
    int parity;
};

// One direction of one group.
struct ForwardRunner {
    const RecurrentStack& stack;
    const Sweeps& sweeps;
    const Plan& plan;
    const RecurrentCall& call;
    const RecurrentTape* tape;
    const Rows* between;  // for a bidirectional stack without a tape: a round's output of the even and the odd layers
    const Group& group;
    const ForwardScratch& scratch;
    char* const base;
    const Size direction;
    const bool flipped;
    const bool descending = direction || stack.options.reverse;
    const Size item = stack.itemsize, last = stack.options.layers - 1;
    const Dropout dropout{call.dropout, call.recurrent_dropout, call.seed};

    Size sweep_of(Size layer) const { return layer * stack.directions + direction; }
    char* state_of(Size layer) const { return base + layer * scratch.state_step; }
    char* work_of(Size layer) const { return base + scratch.work_start + layer * scratch.work_step; }

    // A chunk's rows of a layer's output, with all directions.
    Rows output_of(Size layer, const Slab& slab, const Span& chunk) const {
        if (layer < last && tape)
            return submatrix(tape->field(stack, sweep_of(layer + 1), TAPE_X), group.tape_row + chunk.row);
        if (layer < last && stack.directions == 2) return submatrix(between[layer & 1], group.round_row + chunk.row);
        return submatrix(scratch.output[slab.parity].in(work_of(layer)),
                     stack.directions == 1 ? chunk.row - slab.span.row : 0);
    }

    // Fills `fields` with the tape's rows of a chunk, and returns it; NULL without a tape.
    Rows* tape_of(Size layer, const Span& chunk, Rows* fields) const {
        if (!tape) return nullptr;
        for (int field = 0; field < TAPE_FIELDS; ++field)
            fields[field] = field < TAPE_KEPT
                                ? submatrix(tape->field(stack, sweep_of(layer), field), group.tape_row + chunk.row)
                                : Rows{};
        return fields;
    }

    void load_states(Size layer, Range ranks) const {
        const Carried& carried = scratch.carried;
        char* const state = state_of(layer);
        const Size sweep = sweep_of(layer), bytes = stack.outputs * item;
        for (Size rank = ranks.first; rank < ranks.end; ++rank) {
            char *h = row_at(carried.h.in(state), rank), *mask = row_at(carried.mask.in(state), rank);
            const char* initial = group.at(call.initial[0], rank, sweep);
            copy_row(h, initial, bytes);
            if (stack.cells[0].has_c)
                copy_row(row_at(carried.c.in(state), rank), group.at(call.initial[1], rank, sweep),
                         stack.options.hidden * item);
            char* operand = row_at(carried.operands[descending ? ~group.length(rank) & 1 : 0].in(state), rank);
            if (dropout.recurrent > 0) {
                stack.kernels().drop(nullptr, dropout.recurrent_key(sweep, group.sequence(rank)), dropout.recurrent, 0,
                                     stack.outputs, mask);
                stack.kernels().scale(h, mask, stack.outputs, operand);
            } else {
                copy_row(operand, initial, bytes);
            }
        }
    }

    void store_states(Size layer, Range ranks) const {
        const Carried& carried = scratch.carried;
        char* const state = state_of(layer);
        const Size bytes[] = {stack.outputs * item, stack.options.hidden * item};
        for (int i = 0; i <= stack.cells[0].has_c; ++i)
            for (Size rank = ranks.first; call.final[i].data && rank < ranks.end; ++rank)
                copy_row(group.at(call.final[i], rank, sweep_of(layer)),
                         row_at((i ? carried.c : carried.h).in(state), rank), bytes[i]);
        if (layer < last || !group.batch->lengths) return;
        group.zero_padding(call.y, ranks, direction, bytes[0]);
        group.zero_padding(call.cells, ranks, direction, bytes[1]);
    }

    // The first station of a layer: a chunk's input product, with its biases.
    void project(Crew& crew, Size layer, const Slab& slab, const Span& chunk) const {
        const Cell& cell = stack.cell(layer);
        const Sweep& sweep = sweeps[sweep_of(layer)];
        const Matrix& matrix = sweep.input;
        char* const work = work_of(layer);
        const Rows projected = scratch.projected[slab.parity].in(work), narrowed = scratch.narrowed.in(work);
        const void* bias = sweep.constants.vectors[BIAS_IH];
        const bool records = tape && layer == 0 && direction == 0, narrows = matrix.k && matrix.backend.format->narrow;

        Rows x = layer                  ? output_of(layer - 1, slab, chunk)
                 : matrix.k && !records ? group.in_place(call.x, chunk, matrix.k * item)
                                        : Rows{};
        const bool gathers = !x.data;
        if (gathers)
            x = records ? submatrix(tape->field(stack, 0, TAPE_X), group.tape_row + chunk.row)
                        : scratch.gathered.in(work);
        if (gathers || narrows) {
            crew.share([&](int part) {
                const Range rows(chunk.rows, part, crew.size());
                if (gathers) {
                    group.each_row(chunk, descending, rows, [&](Size row, Size rank, Size time) {
                        const char* source = group.at(call.x, rank, time);
                        if (matrix.k) copy_row(row_at(x, row), source, matrix.k * item);
                        else
                            stack.kernels().interleave(source, cell.gates, stack.options.hidden, bias, cell.gates,
                                                       row_at(projected, row));
                        if (records && tape->resets)
                            tape->resets.get()[group.tape_row + chunk.row + row] = *group.at(call.resets, rank, time);
                    });
                }
                if (narrows) narrow(matrix, submatrix(x, rows.first), rows.size(), submatrix(narrowed, rows.first));
            });
        }
        if (!matrix.k) return;
        crew.share([&](int part) {
            multiply_blocks(matrix,
                            {chunk.rows, narrows ? narrowed : x, projected,
                             cell.finish_input.pointwise ? nullptr : bias, false, flipped, true, nullptr, nullptr},
                            Range(matrix.blocks, part, crew.size()));
        });
        if (!cell.finish_input.pointwise) return;
        Rows fields[TAPE_FIELDS];
        Step step{&sweep.constants, {}, tape_of(layer, chunk, fields), 2};
        step.buffers[STEP_INPUT] = projected;
        run_on_rows(crew, &cell.finish_input, &cell.finish_input + 1, step, chunk.rows, stack.options.hidden);
    }

    // The second station: the chunk's steps, and then what becomes of their output.
    void recur(Crew& crew, Size layer, const Slab& slab, const Span& chunk) const {
        char* const work = work_of(layer);
        const Size width = stack.outputs * item;
        // A few rows go straight to the caller. Many would stall the cell on memory, and are better copied afterwards.
        const bool direct = layer == last && call.y.data && (group.count == 1 || group.rows == group.count);
        const Rows y =
            direct ? submatrix(group.in_place(call.y, chunk, width), 0, direction * call.y.direction) : Rows{};
        const Rows output =
            y.data ? y : submatrix(output_of(layer, slab, chunk), 0, layer < last ? direction * width : 0);
        const bool copies_y = call.y.data && !y.data;
        const Rows cells = layer == last && call.cells.data ? scratch.cells.in(work) : Rows{};
        const TimeLoop loop{stack, stack.cell(layer), sweeps[sweep_of(layer)], group, FORWARD, descending, flipped,
                            dropout.recurrent > 0, scratch.carried, state_of(layer), scratch.transient, work,
                            call.resets.data ? &call.resets : nullptr, nullptr};
        Rows fields[TAPE_FIELDS];
        loop.run(crew, chunk, scratch.projected[slab.parity].in(work), output, cells, tape_of(layer, chunk, fields));
        if (layer < last ? !(dropout.between_layers > 0) : !copies_y && !cells.data) return;
        crew.share([&](int part) {
            group.each_row(chunk, descending, Range(chunk.rows, part, crew.size()),
                           [&](Size row, Size rank, Size time) {
                               char* h = row_at(output, row);
                               if (layer < last) {
                                   return stack.kernels().drop(h, dropout.output_key(layer, group.sequence(rank), time),
                                                               dropout.between_layers, direction * stack.outputs,
                                                               stack.outputs, h);
                               }
                               if (copies_y) copy_row(group.at(call.y, rank, time, direction), h, width);
                               if (call.cells.data)
                                   copy_row(group.at(call.cells, rank, time, direction), row_at(cells, row),
                                            stack.options.hidden * item);
                           });
        });
    }

    // The crew shares the units of every product.
    void run_together(Crew& crew, Range layers) const {
        for (Span rest = group.all(descending); rest.steps;) {
            const Slab slab{group.take(rest, stack.directions == 1 ? plan.slab_rows : rest.rows, descending), 0};
            for (Size layer = layers.first; layer < layers.end; ++layer) {
                for (Span left = slab.span; left.steps;) {
                    const Span chunk = group.take(left, plan.chunk_rows, descending);
                    project(crew, layer, slab, chunk);
                    recur(crew, layer, slab, chunk);
                    if (chunk.rows < group.rows && crew.stopped()) return;
                }
            }
        }
    }

    // Each member has some stations, and is one slab behind the member before it.
    void run_pipeline(Crew& crew, Team& team, int thread) const {
        Size members[2 * most_pipeline_threads];
        assign_stations(stack.costs[FORWARD], plan.crew, members);
        Slab slabs[most_pipeline_threads];
        Span rest = group.all(descending);
        for (Size wave = 0, count = 0; (rest.steps || wave < count + plan.crew - 1) && !crew.stopped(); ++wave) {
            if (rest.steps)
                slabs[count++ % most_pipeline_threads] = {group.take(rest, plan.slab_rows, descending), int(wave & 1)};
            crew.share([&](int part) {
                if (wave < part || wave - part >= count) return;
                const Slab& slab = slabs[(wave - part) % most_pipeline_threads];
                Crew alone(&team, thread);
                for (Size station = 0; station <= 2 * last + 1; ++station) {
                    if (members[station] != part) continue;
                    if (station % 2) recur(alone, station / 2, slab, slab.span);
                    else project(alone, station / 2, slab, slab.span);
                }
            });
        }
    }
};

// Whether this call starts at the far end of each matrix. The next starts where this one ends.
bool next_flip(const RecurrentWeights& weights, Size steps) {
    const bool flipped = weights.flipped.load(std::memory_order_relaxed);
    // Threads that share small weights would lose more by passing this flag around than they gain.
    if (steps % 2 && weights.stack->costs[FORWARD].step > 8192)
        weights.flipped.store(!flipped, std::memory_order_relaxed);
    return flipped;
}

// One step of one group on this thread, as a stream takes it. That may be less work than making a plan, so the plan is
// spelt out, for the compiler to fold into the runner.
__attribute__((flatten, noinline)) int step_unplanned(const RecurrentWeights& weights, const RecurrentCall& call,
                                                      void* given) {
    const RecurrentStack& stack = *weights.stack;
    const Size count = call.batch.count;
    const Plan plan{1, 1, false, false, count, count, count, count, 0, 0};
    const ForwardScratch layout(stack, plan);
    ScratchMemory memory;
    char* const base = memory.reserve(layout.bytes, given);
    if (!base) return MP_NO_MEMORY;
    const Threads alone{1, nullptr, nullptr};
    ScopedTeam team(&alone, 1, true);
    Crew crew(&team, 0);
    const Batch batch{count, 1, nullptr, nullptr, nullptr, call.batch.state_rows};
    const Group group{&batch, nullptr, 0, 1, count, count, 0, 0};
    const ForwardRunner runner{stack, *weights.packed[FORWARD], plan, call, nullptr,
                               nullptr, group, layout, base, 0, next_flip(weights, 1), false};
    const Slab slab{{{0, count, 0}, 1, 0, count}, 0};
    for (Size layer = 0; layer < stack.options.layers; ++layer) {
        runner.load_states(layer, Range(count, 0, 1));
        runner.project(crew, layer, slab, slab.span);
        runner.recur(crew, layer, slab, slab.span);
        runner.store_states(layer, Range(count, 0, 1));
    }
    return MP_OK;
}

// Any call.
__attribute__((noinline)) int run_planned(const RecurrentWeights* weights, const RecurrentCall* call,
                                          RecurrentTape** tape, void* scratch, const Threads* threads) {
    const RecurrentStack& stack = *weights->stack;
    std::unique_ptr<RecurrentTape> made(tape ? new (std::nothrow) RecurrentTape(stack, *call) : nullptr);
    if (tape && (!made || made->failed)) return MP_NO_MEMORY;
    const Schedule own(made ? Batch{} : call->batch);
    const Schedule& schedule = made ? made->schedule : own;
    const Threads alone{1, nullptr, threads->poll};
    Driver driver(*weights, FORWARD, schedule, schedule.workload, scratch ? &alone : threads, made != nullptr);
    Plan& plan = driver.plan;
    if (scratch) plan.chunk_rows = plan.slab_rows = std::min(plan.chunk_rows, std::max(plan.group, stream_rows));
    const ForwardScratch layout(stack, plan);
    if (const int status = driver.reserve(layout.bytes, scratch)) return status;

    const Size layers = stack.options.layers, turns = stack.directions == 1 ? 1 : layers;
    Block spare[2];
    Rows between[2] = {};
    for (Size i = 0; !made && i < std::min<Size>(turns - 1, 2); ++i) {
        const Size stride = stride_for(stack.features(1) * stack.itemsize);
        if (!(spare[i] = new_block(driver.round_rows(), stride))) return MP_NO_MEMORY;
        between[i] = {spare[i].get(), stride};
    }
    const bool flipped = next_flip(*weights, schedule.workload.steps);

    const int status = driver.each_round([&](Size, Size) {
        for (Size turn = 0; turn < turns; ++turn) {
            const Range these(layers, turn, turns);
            driver.each_crew([&](Assignment& job) {
                Crew& crew = job.crew;
                for (Size direction = job.first_direction; direction < job.end_direction; ++direction) {
                    const ForwardRunner runner{stack, *driver.sweeps, plan, *call, made.get(), between, job.group,
                                               layout, job.scratch, direction, flipped};
                    const auto each_layer = [&](auto move) {
                        crew.share([&](int part) {
                            for (Size layer = these.first; layer < these.end; ++layer)
                                (runner.*move)(layer, Range(job.group.count, part, crew.size()));
                        });
                    };
                    each_layer(&ForwardRunner::load_states);
                    if (plan.pipelined) runner.run_pipeline(crew, driver.team, job.thread);
                    else runner.run_together(crew, these);
                    each_layer(&ForwardRunner::store_states);
                }
            });
        }
        return int(MP_OK);
    });
    if (made && !status) made->lanes = plan.lanes, *tape = made.release();
    return status;
}

}  // namespace

int mp_recurrent_forward(const RecurrentWeights* weights, const RecurrentCall* call, RecurrentTape** tape,
                         void* scratch, const Threads* threads) {
    const RecurrentStack& stack = *weights->stack;
    const Batch& batch = call->batch;
    const bool plain = !tape && weights->packs && !batch.lengths && !batch.sequence_starts && !batch.step_starts;
    if (plain && batch.steps == 1 && stack.directions == 1 && batch.count > 0 &&
        batch.count <= stack.unplanned[!scratch && threads->count > 1])
        return step_unplanned(*weights, *call, scratch);
    return run_planned(weights, call, tape, scratch, threads);
}

size_t mp_scratch_bytes(const RecurrentWeights* weights, Size count) {
    const RecurrentStack& stack = *weights->stack;
    Plan plan = make_plan(stack.costs[FORWARD], {count, 1, count, 0}, 1, core_cache_bytes());
    plan.chunk_rows = plan.slab_rows = std::max(plan.group, stream_rows);
    return size_t(ForwardScratch(stack, plan).bytes);
}

Outline mp_outline(const RecurrentStack* stack, Size count, Size steps, int training, int threads, Size cache_bytes) {
    const Plan plan = make_plan(training ? stack->training_costs() : stack->costs[FORWARD],
                                {count, steps, count * steps, 0}, threads, cache_bytes);
    return {plan.workers(), plan.longest,
            size_t((plan.lanes << plan.directions_apart) * ForwardScratch(*stack, plan).bytes)};
}
