#include "_engine/operators/recurrent/schedule.h"

#include <numeric>

Span Group::all(bool descending) const {
    const Size steps = count ? length(0) : 0;
    Clock clock = descending ? Clock{steps, 0, rows} : Clock{-1, count, -count};
    if (steps) advance(clock, descending);
    return {clock, steps, 0, rows};
}

Span Group::take(Span& rest, Size most_rows, bool descending) const {
    Span span{rest.start, 0, 0, 0};
    if (rest.rows <= most_rows) {
        span.steps = rest.steps, span.rows = rest.rows;
    } else if (!batch->lengths) {
        span.steps = most_rows / count, span.rows = span.steps * count;
        rest.start.time += descending ? -span.steps : span.steps;
        rest.start.row += descending ? -span.rows : span.rows;
    } else {
        for (; span.rows + rest.start.live <= most_rows; ++span.steps, advance(rest.start, descending))
            span.rows += rest.start.live;
    }
    rest.steps -= span.steps, rest.rows -= span.rows;
    span.row = descending ? rest.row + rest.rows : rest.row;
    if (!descending) rest.row += span.rows;
    return span;
}

Rows Group::in_place(const Series& series, const Span& span, Size row_bytes) const {
    if (batch->step_starts || (count > 1 && (batch->lengths || batch->sequence_starts))) return {};
    if (count > 1 && span.steps > 1 && series.step != count * series.sequence) return {};
    const Size stride = span.rows == 1 ? row_bytes : count == 1 ? series.step : series.sequence;
    return stride < row_bytes ? Rows{} : Rows{at(series, 0, count == 1 ? span.row : span.row / count), stride};
}

void Group::zero_padding(const Series& series, Range ranks, Size direction, Size bytes) const {
    if (!series.data || !batch->lengths || batch->sequence_starts || batch->step_starts) return;
    for (Size rank = ranks.first; rank < ranks.end; ++rank)
        for (Size time = length(rank); time < batch->steps; ++time)
            copy_row(at(series, rank, time, direction), nullptr, bytes);
}

Schedule::Schedule(const Batch& given)
    : batch(given), workload{given.count, given.steps, given.count * given.steps, 0} {
    const Size* lengths = batch.lengths;
    if (!lengths) return;
    const Size* end = lengths + batch.count;
    const Size all_rows = workload.rows;
    workload.rows = std::accumulate(lengths, end, Size(0));
    workload.steps = batch.count ? *std::max_element(lengths, end) : 0;
    if (workload.rows == all_rows) batch.lengths = nullptr;
    if (std::is_sorted(lengths, end, std::greater<>())) return;
    ranking = new_block(batch.count, sizeof(Size));
    if ((failed = !ranking)) return;
    Size* order = reinterpret_cast<Size*>(ranking.get());
    std::iota(order, order + batch.count, 0);
    std::sort(order, order + batch.count,
              [=](Size a, Size b) { return lengths[a] != lengths[b] ? lengths[a] > lengths[b] : a < b; });
}

Size Schedule::deal(const Plan& plan, Size first, Size tape_row, Group* groups) const {
    const Size count = std::min(plan.round, batch.count - first);
    Size rows = 0;
    for (Size lane = 0; lane < plan.lanes; ++lane) {
        Group& group = groups[lane];
        const Range run(count, lane, plan.lanes);
        group = {&batch, reinterpret_cast<const Size*>(ranking.get()), first + run.first, 1, run.size(),
                 run.size() * batch.steps, rows, tape_row + rows};
        if (batch.lengths) {  // as cards are, so that every lane gets long and short ones
            group.first = first + lane, group.skip = plan.lanes, group.count = divide_up(count - lane, plan.lanes);
            group.rows = 0;
            for (Size rank = 0; rank < group.count; ++rank) group.rows += group.length(rank);
        }
        rows += group.rows;
    }
    return rows;
}

Size mp_first_bad_length(const Batch* batch) {
    for (Size n = 0; batch->lengths && n < batch->count; ++n)
        if (batch->lengths[n] < 0 || batch->lengths[n] > batch->steps) return n;
    return -1;
}
