#include "_engine/operators/recurrent/driver.h"

Driver::Driver(const RecurrentWeights& weights, Pass pass, const Schedule& schedule, const Workload& workload,
               const Threads* threads, bool training)
    : stack(*weights.stack),
      schedule_(schedule),
      costs_(pass == FORWARD && training ? stack.training_costs() : stack.costs[pass]),
      plan(prepare(weights, pass, workload, threads)),
      // Backward's sums may have work for threads that its loop has not.
      team(threads,
           pass == FORWARD
               ? int(plan.workers())
               : std::max(int(plan.workers()), mp_threads_for(double(workload.rows) * stack.costs[pass].step)),
           true, multiply_adds(costs_, workload)) {
    if (team.size >= plan.workers()) return;
    // The lanes order a tape's rows, and with them its sums, which must not depend on who else wants the pool.
    Workload fewer = workload;
    if (training) fewer.lanes = plan.lanes;
    plan = make_plan(costs_, fewer, team.size, core_cache_bytes());
}

// Packing comes first, since it takes the threads for itself.
Plan Driver::prepare(const RecurrentWeights& weights, Pass pass, const Workload& workload, const Threads* threads) {
    if (weights.packs) {
        sweeps = weights.packed_for(pass, threads);
    } else {
        const Threads to_the_end = never_stopped(threads);
        if (own_sweeps_.emplace(stack, weights.arrays, pass, &workload, &to_the_end).status == MP_OK)
            sweeps = &*own_sweeps_;
    }
    return make_plan(costs_, workload, threads->count, core_cache_bytes());
}

int Driver::reserve(Size bytes, void* given) {
    if (!sweeps || schedule_.failed) return MP_NO_MEMORY;
    crew_bytes_ = round_up(bytes, alignof(Crew::Part));
    const Size crews_bytes = parts_bytes(plan) + (plan.lanes << plan.directions_apart) * crew_bytes_;
    const Size total = crews_bytes + (plan.lanes > 1 ? plan.lanes * Size(sizeof(Group)) : 0);
    if (!(scratch_ = memory_.reserve(total, given))) return MP_NO_MEMORY;
    if (plan.lanes > 1) groups = reinterpret_cast<Group*>(scratch_ + crews_bytes);
    return MP_OK;
}
