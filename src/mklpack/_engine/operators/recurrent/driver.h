// What the forward and backward drivers share: a call's threads, plan, sweeps and scratch, and its rounds.
#pragma once

#include <optional>

#include "_engine/operators/recurrent/time_loop.h"
#include "_engine/system/system.h"

// One task of a round: a member of the crew that runs some directions of a group.
struct Assignment {
    const Group& group;
    Size first_direction, end_direction;
    int thread;
    Crew crew;
    char* scratch;
};

class ScratchMemory {
public:
    // Unless it is `given`, the memory is aligned for a Crew::Part. NULL if there is none.
    char* reserve(Size bytes, void* given) {
        if (given || bytes <= Size(sizeof small_)) return given ? static_cast<char*>(given) : small_;
        if (!(block_ = new_block(bytes + line_bytes))) return nullptr;
        return block_.get() + reinterpret_cast<uintptr_t>(block_.get()) % alignof(Crew::Part);  // a block is to a line
    }

private:
    Block block_;
    alignas(Crew::Part) char small_[5 * 1024];  // spares a short call the allocator, and fits a small stack
};

class Driver {
public:
    Driver(const RecurrentWeights& weights, Pass pass, const Schedule& schedule, const Workload& workload,
           const Threads* threads, bool training);

    // Gets `bytes` of scratch for each crew, unless it is `given`. Returns the status.
    int reserve(Size bytes, void* given = nullptr);

    // Deals each round to `groups`, and calls body(first_rank, rows), until that returns a failure.
    template <class Body>
    int each_round(Body body) {
        int status = MP_OK;
        for (Size first = 0, row = 0; first < schedule_.batch.count && !status; first += plan.round) {
            if (first && mp_team_stopped(&team, 0)) return MP_STOPPED;
            const Size rows = schedule_.deal(plan, first, row, groups);
            status = body(first, rows);
            status = status ? status : status_of(team);
            row += rows;
        }
        return status;
    }

    // Runs body(assignment) for every member of every crew.
    template <class Body>
    void each_crew(Body body) {
        if (plan.crew > 1) std::memset(scratch_, 0, size_t(parts_bytes(plan)));
        run_tasks(team, plan.workers(), [&](Size task, int thread) {
            const Size crew = plan.crew == 1 ? task : task / plan.crew, apart = plan.directions_apart;
            Crew::Part* parts = reinterpret_cast<Crew::Part*>(scratch_) + crew * plan.crew;
            Assignment assignment{groups[crew >> apart],
                                  crew & apart,
                                  apart ? (crew & 1) + 1 : stack.directions,
                                  thread,
                                  Crew(&team, thread, int(task - crew * plan.crew), int(plan.crew), parts),
                                  scratch_ + parts_bytes(plan) + crew * crew_bytes_};
            if (assignment.group.count) body(assignment);
        });
    }

    // The most rows in a round: the first has the longest sequences.
    Size round_rows() { return schedule_.deal(plan, 0, 0, groups); }

    static Size parts_bytes(const Plan& plan) { return plan.crew > 1 ? plan.workers() * Size(sizeof(Crew::Part)) : 0; }

    const RecurrentStack& stack;
    const Sweeps* sweeps = nullptr;  // NULL after a failure

private:
    const Schedule& schedule_;
    std::optional<Sweeps> own_sweeps_;
    const Costs costs_;
    Plan prepare(const RecurrentWeights& weights, Pass pass, const Workload& workload, const Threads* threads);

public:
    Plan plan;
    ScopedTeam team;
    Group* groups = &only_group_;  // one for each lane, after `reserve`

private:
    Group only_group_;
    char* scratch_ = nullptr;
    Size crew_bytes_ = 0;
    ScratchMemory memory_;
};
