#include "_engine/operators/recurrent/time_loop.h"

namespace {

constexpr double work_between_polls = 1e7;  // multiply-adds
constexpr Size few_rows = 16;  // whose tape can be fetched a whole step ahead, and still be in cache

}  // namespace

void TimeLoop::multiply(Crew& crew, const Stage& stage, const Step& step, Size rows, bool from_end) const {
    const Matrix& matrix = sweep.matrices[stage.matrix];
    crew.share([&](int part) {
        // Every member narrows the rows for itself: that is quicker than another meeting.
        const Rows narrowed = submatrix(transient.narrowed.in(transient_base), part * group.count);
        const Rows operand = narrow(matrix, step.buffers[stage.operand], rows, narrowed);
        multiply_blocks(
            matrix, {rows, operand, step.buffers[STEP_PRODUCT], nullptr, false, from_end, true, stage.pointwise, &step},
            Range(matrix.blocks, part, crew.size()));
    });
}

// Zeroes the state of the sequences that start afresh at this step, or going back, its gradient.
void TimeLoop::reset(Crew& crew, const Clock& clock) const {
    const auto resets_now = [&](Size rank) {
        return resets ? *group.at(*resets, rank, clock.time) : taped_resets[clock.row + rank];
    };
    Size first = 0;
    while (first < clock.live && !resets_now(first)) ++first;
    if (first == clock.live) return;
    crew.share([&](int part) {
        const Range ranks(clock.live, part, crew.size());
        for (Size rank = ranks.first; rank < ranks.end; ++rank)
            if (resets_now(rank))
                for (const Place& buffer : {carried.h, carried.c, carried.operands[0], carried.operands[1]})
                    copy_row(row_at(buffer.in(carried_base), rank), nullptr, buffer.stride);
    });
}

void TimeLoop::run(Crew& crew, const Span& span, Rows input, Rows output, Rows cells, Rows* tape) const {
    Step step;
    step.constants = &sweep.constants, step.tape = tape, step.ahead = 0;
    Rows* const buffers = step.buffers;
    buffers[STEP_H] = carried.h.in(carried_base), buffers[STEP_C] = carried.c.in(carried_base);
    buffers[STEP_MASK] = masked ? carried.mask.in(carried_base) : Rows{};
    buffers[STEP_PRODUCT] = transient.product.in(transient_base);
    buffers[STEP_INNER] = transient.inner.in(transient_base);
    buffers[STEP_PARKED] = transient.parked.in(transient_base);
    buffers[STEP_INPUT] = input, buffers[STEP_OUTPUT] = output, buffers[STEP_CELLS] = cells;
    buffers[STEP_OPERAND] = carried.operands[span.start.time & 1].in(carried_base);
    buffers[STEP_NEXT] = carried.operands[~span.start.time & 1].in(carried_base);

    const Matrix& first_matrix = sweep.matrices[0];
    if (cell.lone && group.count == 1 && crew.size() == 1 && !tape && !masked && !resets && !cells.data &&
        first_matrix.packed && first_matrix.backend.format == stack.backend.kernels->format &&
        first_matrix.blocks * first_matrix.block_bytes <= LONE_MOST_BYTES) {
        for (const int moving : {STEP_INPUT, STEP_OUTPUT})
            buffers[moving] = submatrix(buffers[moving], span.start.row - span.row);
        return cell.lone(&step, first_matrix.packed, span.steps, descending ? -1 : 1);
    }

    // A small layer's steps are short, so all that can be is settled beforehand.
    Product products[MOST_MATRICES];
    bool direct = crew.size() == 1;
    for (int i = 0; i < cell.matrix_count; ++i)
        direct = direct && is_one_product(sweep.matrices[i], group.count, buffers[STEP_PRODUCT], products[i]);
    const Format& format = *stack.backend.format;
    const Stages& stages = pass == FORWARD ? cell.forward : cell.backward;
    const Stage* const end = stages.stages + stages.count;
    const bool polls = stack.costs[pass].step * double(span.steps) > work_between_polls;
    // Going back, nothing comes to the first step from a later one.
    const Size first_time = pass == FORWARD ? -1 : descending ? group.length(0) - 1 : 0;

    Clock clock = span.start;
    for (Size left = span.steps, row = span.row; left > 0 && !(polls && crew.stopped()); --left) {
        const Size rows_on = clock.row - row, rows = clock.live;
        row = clock.row;
        step.ahead = rows > few_rows ? 1 : descending ? -rows : rows;
        const auto move_on = [=](Rows& matrix) { matrix.data += matrix.data ? rows_on * matrix.stride : 0; };
        move_on(buffers[STEP_INPUT]), move_on(buffers[STEP_OUTPUT]), move_on(buffers[STEP_CELLS]);
        if (tape) std::for_each_n(tape, int(TAPE_FIELDS), move_on);
        if (resets) reset(crew, clock);

        // Each step begins with the weights that the last one left in the cache.
        const bool from_end = (clock.time & 1) != flipped;
        const Stage* stage = stages.stages;
        if (clock.time == first_time) {
            const Rows product = buffers[STEP_PRODUCT];
            crew.share([&](int part) { copy_row(product.data, nullptr, part ? 0 : rows * product.stride); });
            run_on_rows(crew, stage, stage + 1, step, rows, stack.outputs);
            ++stage;
        }
        while (stage < end) {
            const Stage* const first = stage++;
            if (first->matrix == WHOLE_ROWS) {
                while (stage < end && stage->matrix == WHOLE_ROWS) ++stage;
                run_on_rows(crew, first, stage, step, rows, stack.options.hidden);
            } else if (direct) {
                const Matrix& matrix = sweep.matrices[first->matrix];
                Product& product = products[first->matrix];
                product.rows = rows, product.descending = from_end;
                product.a = narrow(matrix, buffers[first->operand], rows, transient.narrowed.in(transient_base));
                format.multiply(&product);
                const Tile tile{0, rows, 0, matrix.units};
                if (first->pointwise) first->pointwise(&step, &tile);
            } else {
                multiply(crew, *first, step, rows, from_end);
            }
        }

        if (taped_resets) reset(crew, clock);
        std::swap(buffers[STEP_OPERAND].data, buffers[STEP_NEXT].data);
        group.advance(clock, descending);
    }
}
