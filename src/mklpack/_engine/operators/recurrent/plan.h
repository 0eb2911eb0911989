// How threads share a recurrent call: one pure function, from sizes to a plan.
#pragma once

#include "_engine/rows.h"

// What the plan needs to know of a stack, going one way: forward or back.
struct Costs {
    Size layers, directions;
    double first_input, later_input, step;  // the multiply-adds for one row of one sweep
    Size weight_bytes, vector_bytes;
    Size blocks;           // the most threads that can share a step's product
    Size phases;           // the times that those would meet in a step
    Size projected_bytes;  // of one row's gates
    Size operand_bytes;    // of one row of the first product
};

struct Workload {
    Size sequences, steps, rows;
    Size lanes;  // 0 if the plan may choose
};

// Roughly, in multiply-adds. Fewer than four rows wait for the weights, and take about as long as four.
inline double multiply_adds(const Costs& costs, const Workload& load) {
    return double(costs.layers * costs.directions) * std::max(double(load.rows), 4.0 * double(load.steps)) *
           (costs.step + std::max(costs.first_input, costs.later_input));
}

// The batch runs in rounds, and a round's sequences are dealt to lanes, which never wait for each other. With
// `directions_apart`, each direction of a lane has threads of its own. Those threads are a crew, which shares out
// either the units of every step or, if `pipelined`, the layers.
struct Plan {
    Size lanes, crew;
    bool directions_apart, pipelined;
    Size round;       // the sequences in a round
    Size group;       // and in one of its lanes, at most
    Size chunk_rows;  // whose inputs are multiplied at once
    Size slab_rows;   // that go through one layer before the next begins on them
    double cycles;    // an estimate
    double longest;   // the multiply-adds of the busiest thread; both are 0 if there was nothing to choose

    Size workers() const { return lanes * crew * (directions_apart ? 2 : 1); }
};

constexpr Size most_pipeline_threads = 16;

// More threads never give a plan with fewer workers or a longer `longest`. With a fixed count of lanes, the workers
// may outnumber the threads.
Plan make_plan(const Costs& costs, const Workload& workload, Size threads, Size cache_bytes);

// One step of up to this many sequences needs no plan: it is one group on one thread, whatever the cache.
Size unplanned_batch(const Costs& costs, Size threads);

// A pipeline's stations are each layer's input product and then its steps. This gives each its member: that of the
// station before, or the next. None may be skipped, since what a station hands on is kept for only one wave.
void assign_stations(const Costs& costs, Size crew, Size* members);
