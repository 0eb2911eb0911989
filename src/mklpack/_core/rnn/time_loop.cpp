#include "_core/rnn/time_loop.h"

namespace {

constexpr double work_between_polls = 1e7;  // multiply-adds

}  // namespace

inline void TimeLoop::multiply(const Matrix& matrix, Rows operand, Size rows, bool from_end, int part, int parts,
                               Pointwise finish, const Step* step) const {
    // Every member narrows the rows for itself: that is quicker than another meeting.
    if (stack.narrowed_operand) operand = narrow(matrix, operand, rows, below(transient.narrowed, part * group.count));
    multiply_blocks(matrix, {rows, operand, transient.product, nullptr, false, from_end, true, finish, step},
                    Range(matrix.blocks, part, parts));
}

inline void TimeLoop::run_stages(Crew& crew, const Step& step, const Clock& clock, bool has_operand) const {
    const Stages& stages = pass == FORWARD ? cell.forward : cell.backward;
    const Stage *stage = stages.stages, *const end = stage + stages.count;
    // Each step begins with the weights that the last one left in the cache.
    const bool from_end = (clock.time & 1) != flipped;
    if (!has_operand) {
        crew.share([&](int part) {
            const Range rows(clock.live, part, crew.size());
            const Tile tile{rows.first, rows.size(), 0, stack.outputs};
            copy_row(row_at(transient.product, rows.first), nullptr, rows.size() * transient.product.stride);
            stage->pointwise(&step, &tile);
        });
        ++stage;
    }
    while (stage < end) {
        const Stage* const first = stage++;
        if (first->matrix != WHOLE_ROWS) {
            crew.share([&](int part) {
                multiply(sweep.matrices[first->matrix], step.buffers[first->operand], clock.live, from_end, part,
                         crew.size(), first->pointwise, &step);
            });
            continue;
        }
        while (stage < end && stage->matrix == WHOLE_ROWS) ++stage;
        crew.share([&](int part) {
            const Range rows(clock.live, part, crew.size());
            const Tile tile{rows.first, rows.size(), 0, stack.design.hidden};
            for (const Stage* each = first; each < stage; ++each) each->pointwise(&step, &tile);
        });
    }
}

// Zeroes the state of the sequences that start afresh at this step, or going back, its gradient.
void TimeLoop::reset(Crew& crew, const Clock& clock) const {
    const auto resets_now = [&](Size rank) { return resets ? *group.at(*resets, rank, clock.time) : taped_resets[clock.row + rank]; };
    Size first = 0;
    while (first < clock.live && !resets_now(first)) ++first;
    if (first == clock.live) return;
    crew.share([&](int part) {
        const Range ranks(clock.live, part, crew.size());
        for (Size rank = ranks.first; rank < ranks.end; ++rank)
            if (resets_now(rank))
                for (const Rows& buffer : {carried.h, carried.c, carried.operands[0], carried.operands[1]})
                    copy_row(row_at(buffer, rank), nullptr, buffer.stride);
    });
}

void TimeLoop::run(Crew& crew, const Span& span, Step step) const {
    step.constants = &sweep.constants;
    step.buffers[STEP_H] = carried.h, step.buffers[STEP_C] = carried.c;
    step.buffers[STEP_MASK] = masked ? carried.mask : Rows{};
    step.buffers[STEP_PRODUCT] = transient.product;
    step.buffers[STEP_INNER] = transient.inner, step.buffers[STEP_PARKED] = transient.parked;
    const bool polls = stack.costs[pass].step * double(span.steps) > work_between_polls;
    const Size first_time = descending ? group.length(0) - 1 : 0;

    Clock clock = span.start;
    for (Size i = 0, row = span.row; i < span.steps && !(polls && crew.stopped()); ++i, group.advance(clock, descending)) {
        const Size rows_on = clock.row - row;
        row = clock.row;
        for (const int moving : {STEP_INPUT, STEP_OUTPUT, STEP_CELLS}) step.buffers[moving] = below(step.buffers[moving], rows_on);
        if (step.tape[TAPE_Z].data)
            for (Rows& field : step.tape) field = below(field, rows_on);
        step.buffers[STEP_OPERAND] = carried.operands[clock.time & 1];
        step.buffers[STEP_NEXT] = carried.operands[~clock.time & 1];
        if (resets) reset(crew, clock);
        // Going back, nothing comes to the first step from a later one.
        run_stages(crew, step, clock, pass == FORWARD || clock.time != first_time);
        if (taped_resets) reset(crew, clock);
    }
}
