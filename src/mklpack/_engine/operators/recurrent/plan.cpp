// The plan is the quickest by a rough count of cycles. Its constants need only be right to a factor of two or so:
// where two plans are that close, either will do.
#include "_engine/operators/recurrent/plan.h"

#include <cmath>

namespace {

constexpr Size most_group = 128;  // more rows make a product no faster, and scratch must not grow with the batch
constexpr Size least_chunk = 48, most_chunk = 128, slab = 1024, pipeline_chunk = 8;
constexpr double usual_cache = 1 << 20;

// In cycles.
constexpr double step_overhead = 200;  // mostly the latency of the gates
constexpr double meeting = 900, meeting_per_member = 40;
constexpr double start = 5000, start_per_worker = 300;
constexpr double bytes_from_afar = 20;  // in a cycle, from L3 or another core
constexpr double doubt = 1.1;  // threads have to promise this gain: how far apart their cores are is unknown

struct Estimator {
    const Costs& costs;
    const Workload load;
    double cache;

    double arithmetic(double multiply_adds) const {
        return multiply_adds * double(costs.weight_bytes) / double(2 * costs.vector_bytes);
    }

    // A product of `rows` with so many weights, among `resident` that compete for the cache.
    double product(double weights, double rows, double resident) const {
        const double bytes = weights * double(costs.weight_bytes);
        const double missed = std::max(0.0, 1 - 0.75 * cache / (resident * double(costs.weight_bytes)));
        const double fetching = bytes * ((1 - missed) / (0.75 * double(costs.vector_bytes)) + missed / bytes_from_afar);
        const double computing = arithmetic(weights * rows);
        return std::max(fetching, computing) + 0.25 * std::min(fetching, computing);
    }

    // One step of `rows`, of which this thread has `share` of the units.
    double step(double rows, double share, double resident) const {
        const double gates = 8 * rows * share * double(costs.projected_bytes) / double(costs.vector_bytes);
        return product(costs.step * share, rows, resident) + gates + step_overhead;
    }

    double all_arithmetic() const { return arithmetic(multiply_adds(costs, load)); }

    Plan sized(Size lanes, Size crew, bool apart, bool pipelined) const {
        Plan plan{lanes, crew, apart, pipelined, load.sequences, load.sequences, 0, 0, 0, 0};
        if (load.sequences > lanes * most_group)
            plan.round = divide_up(load.sequences, divide_up(load.sequences, lanes * most_group));
        plan.group = lanes == 1 ? plan.round : divide_up(plan.round, lanes);
        // Enough rows to hide the fetching of the input's weights, and if possible few enough to stay in cache.
        Size chunk = pipeline_chunk;
        if (!pipelined) {
            // Going back, chunks order the sums of the biases, so neither the crew nor the processor has a say.
            const double room = load.lanes ? usual_cache : cache * double(crew);
            const Size fitting = load.rows <= least_chunk ? 0 : Size(room) / 8 / costs.projected_bytes;
            chunk = costs.step * double(costs.weight_bytes) > room / 2 ? most_chunk
                                                                       : std::clamp(fitting, least_chunk, most_chunk);
        }
        const Size all = std::min(load.rows, plan.group * load.steps);
        plan.chunk_rows = std::max(plan.group, std::min(chunk, all));
        plan.slab_rows =
            pipelined || costs.layers == 1 ? plan.chunk_rows : std::max(plan.chunk_rows, std::min(slab, all));
        return plan;
    }

    Plan estimated(Size lanes, Size crew, bool apart, bool pipelined) const {
        Plan plan = sized(lanes, crew, apart, pipelined);
        const double sequences = double(divide_up(load.sequences, lanes)), steps = double(load.steps);
        const double rows = double(load.rows) * sequences / double(load.sequences);
        const double live = std::max(1.0, rows / steps), chunks = std::ceil(rows / double(plan.chunk_rows));
        const double meet = crew > 1 ? meeting + meeting_per_member * double(crew) : 0;
        const auto input = [&](double weights, double resident) {
            return weights > 0 ? chunks * product(weights, rows / chunks, resident) : 0;
        };
        if (pipelined) {
            double weights[most_pipeline_threads] = {}, cycles[most_pipeline_threads] = {};
            Size members[2 * most_pipeline_threads];
            const auto weights_at = [&](Size s) {
                return s % 2 ? costs.step : s ? costs.later_input : costs.first_input;
            };
            assign_stations(costs, crew, members);
            for (Size s = 0; s < 2 * costs.layers; ++s) weights[members[s]] += weights_at(s);
            for (Size s = 0; s < 2 * costs.layers; ++s) {
                const Size m = members[s];
                cycles[m] += s % 2 ? steps * step(live, 1, weights[m]) : input(weights_at(s), weights[m]);
                if (s && members[s - 1] != m)
                    cycles[m] +=
                        rows * double(s % 2 ? costs.projected_bytes : costs.operand_bytes) / (bytes_from_afar / 4);
            }
            plan.cycles = (*std::max_element(cycles, cycles + crew) / chunks + meet) * (chunks + double(crew) - 1);
            plan.longest = rows * *std::max_element(weights, weights + crew);
        } else {
            const double share = double(divide_up(costs.blocks, crew)) / double(costs.blocks),
                         later = double(costs.layers - 1);
            const double sweeps = double(apart ? 1 : costs.directions);
            const double inputs = costs.first_input + later * costs.later_input;
            // A call of few steps finds in the cache only what is left there by all its weights.
            const double all = (inputs + double(costs.layers) * costs.step) * sweeps * share;
            const double resident = load.steps < 4 ? all : costs.step * share;
            const double handing_over = crew > 1 ? live * double(costs.operand_bytes) / (bytes_from_afar / 2) : 0;
            const double layer =
                steps * (step(live, share, resident) + double(costs.phases) * meet + handing_over) + 3 * chunks * meet;
            plan.cycles =
                sweeps * (double(costs.layers) * layer + input(inputs * share, std::max(resident, inputs * share)));
            plan.longest = rows * all;
        }
        if (plan.workers() > 1) plan.cycles = doubt * plan.cycles + start + start_per_worker * double(plan.workers());
        return plan;
    }
};

}  // namespace

// Stations are dealt by their cycles for one row, when only their own weights are in the cache.
void assign_stations(const Costs& costs, Size crew, Size* members) {
    const Estimator estimator{costs, {}, 0x1p60};
    const double first = estimator.arithmetic(costs.first_input), later = estimator.arithmetic(costs.later_input);
    const double step = estimator.step(1, 1, costs.step);
    const double members_per_cycle = double(crew) / (first + step + double(costs.layers - 1) * (later + step));
    double before = 0;
    for (Size station = 0; station < 2 * costs.layers; ++station) {
        const double cycles = station % 2 ? step : station ? later : first;
        const Size by_cycles = Size((before + cycles / 2) * members_per_cycle);
        members[station] = station ? std::min(by_cycles, members[station - 1] + 1) : 0;
        before += cycles;
    }
}

Size unplanned_batch(const Costs& costs, Size threads) {
    // A longer step would not notice its plan, and has to look out for Ctrl-C.
    const double most_cycles = threads > 1 ? 2 * start : 200 * start;
    Size count = most_group;
    while (count && Estimator{costs, {count, 1, count, 0}, 0}.all_arithmetic() >= most_cycles) count /= 2;
    return count;
}

// Each count of workers is tried in turn, and replaces the plan so far only if it is quicker and gives no thread more
// to do. The plan for some threads is thus the plan for one fewer, or else one that uses them all.
Plan make_plan(const Costs& costs, const Workload& load, Size threads, Size cache_bytes) {
    const Estimator estimator{costs, load, double(cache_bytes)};
    const Size least = std::max<Size>(load.lanes, 1);
    if (threads <= least || load.rows == 0 || estimator.all_arithmetic() < 2 * start)
        return estimator.sized(least, 1, false, false);

    Plan best = estimator.estimated(least, 1, false, false);
    const double all_work = best.longest * double(load.sequences) / double(divide_up(load.sequences, least));
    const auto consider = [&](Size lanes, Size crew, bool apart) {
        if (lanes > load.sequences || (load.lanes && lanes != load.lanes)) return;
        for (const bool pipelined : {false, true}) {
            const bool can_pipeline = crew > 1 && crew <= std::min(2 * costs.layers, most_pipeline_threads) &&
                                      costs.layers <= most_pipeline_threads && costs.directions == 1 && !load.lanes;
            if (pipelined ? !can_pipeline : crew > costs.blocks) continue;
            // Most are turned down here, which keeps the search short.
            const Size share =
                divide_up(load.sequences, lanes) * (pipelined ? costs.blocks : divide_up(costs.blocks, crew));
            const double least_longest =
                all_work * double(share) / double(load.sequences * costs.blocks * (pipelined ? crew : 1 + apart));
            if (least_longest > 1.001 * best.longest) continue;
            const Plan plan = estimator.estimated(lanes, crew, apart, pipelined);
            if (plan.cycles < best.cycles && plan.longest <= best.longest) best = plan;
        }
    };
    for (Size workers = least + 1; workers <= std::min<Size>(threads, TEAM_MOST_THREADS); ++workers) {
        if (start_per_worker * double(workers) > best.cycles) break;
        for (Size apart = 0; apart < costs.directions && !(apart && workers % 2); ++apart) {
            const Size each = workers >> apart;
            for (Size factor = 1; factor * factor <= each; ++factor) {
                if (each % factor) continue;
                consider(each / factor, factor, apart);
                if (factor * factor < each) consider(factor, each / factor, apart);
            }
        }
    }
    return best;
}
