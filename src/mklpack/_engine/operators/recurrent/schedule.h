// The order in which a batch runs, and where its rows lie.
//
// Sequences are ranked longest first, so the live ones are always the leading rows of a step. The engine keeps a
// group's rows step after step, and within a step by rank, with no padding: any run of steps is one dense matrix.
#pragma once

#include "_engine/operators/recurrent/plan.h"

// A step of a group: how many sequences have it, and the row of the first.
struct Clock {
    Size time, live, row;
};

// Some steps in a row. `start` is the one that is visited first.
struct Span {
    Clock start;
    Size steps;
    Size row, rows;  // the lowest, and how many
};

// The sequences that one lane has in one round.
struct Group {
    const Batch* batch;
    const Size* order;  // the batch's sequences by rank; NULL if they are in order
    Size first, skip, count;
    Size rows;
    Size round_row, tape_row;  // the rows before it in its round, and in the whole batch

    Size sequence(Size rank) const { return order ? order[first + rank * skip] : first + rank * skip; }
    Size length(Size rank) const { return batch->lengths ? batch->lengths[sequence(rank)] : batch->steps; }

    // Moves to the next step, or the one before.
    void advance(Clock& clock, bool descending) const {
        if (descending) {
            --clock.time;
            while (clock.live < count && length(clock.live) > clock.time) ++clock.live;
            clock.row -= clock.live;
        } else {
            clock.row += clock.live;
            ++clock.time;
            if (batch->lengths)
                while (clock.live && length(clock.live - 1) <= clock.time) --clock.live;
        }
    }

    Span all(bool descending) const;
    // Takes from the start of `rest` as many steps as have at most so many rows. One step must fit.
    Span take(Span& rest, Size most_rows, bool descending) const;

    char* at(const Series& series, Size rank, Size time, Size direction = 0) const {
        const Size n = sequence(rank);
        return series.data + (batch->step_starts ? batch->step_starts[time] : time) * series.step +
               (batch->sequence_starts ? batch->sequence_starts[n] : n) * series.sequence +
               direction * series.direction;
    }
    char* at(const State& state, Size rank, Size sweep) const {
        const Size n = sequence(rank);
        return state.data
                   ? state.data + sweep * state.sweep + (batch->state_rows ? batch->state_rows[n] : n) * state.sequence
                   : nullptr;
    }

    // A span of a series as a matrix where it lies, if its rows are evenly spaced; otherwise NULL data.
    Rows in_place(const Series& series, const Span& span, Size row_bytes) const;

    // visit(row, rank, time) for some of a span's rows, which are numbered from its lowest.
    template <class Visit>
    void each_row(const Span& span, bool descending, Range rows, Visit visit) const {
        Clock clock = span.start;
        for (Size step = 0; step < span.steps; ++step, advance(clock, descending)) {
            const Size base = clock.row - span.row, end = std::min(clock.live, rows.end - base);
            for (Size rank = std::max<Size>(0, rows.first - base); rank < end; ++rank)
                visit(base + rank, rank, clock.time);
        }
    }

    // Zeroes what lies beyond the ends of some ranks' sequences, if the batch has a place for it.
    void zero_padding(const Series& series, Range ranks, Size direction, Size bytes) const;
};

struct Schedule {
    Batch batch;
    Workload workload;
    Block ranking;  // for Group::order
    bool failed = false;

    explicit Schedule(const Batch& batch);

    // Deals the round that starts at rank `first` to the plan's lanes, and returns its rows.
    Size deal(const Plan& plan, Size first, Size tape_row, Group* groups) const;
};
