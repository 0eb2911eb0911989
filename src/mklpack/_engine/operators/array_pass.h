// How threads share one pass over an array, which does a little arithmetic on each value.
#pragma once

#include "_engine/rows.h"

class ArrayPass {
public:
    // There are `items` independent things to do, each on about `values` values.
    ArrayPass(const Threads* threads, Size items, Size values)
        : items_(items),
          values_(double(items) * double(values)),
          team_(threads, int(std::min<Size>(threads_for_product(threads, work()), std::max<Size>(items, 1))), false,
                work()) {}

    int threads() const { return team_.size; }

    // Calls body(first, end, thread) on runs of items that cover them all, and returns the call's status.
    template <class Body>
    int run(Body body) {
        const Size tasks = std::min(items_, team_.size * std::min<Size>(1 + Size(values_ / task_values), 1024));
        run_tasks(team_, tasks, [&](Size task, int thread) {
            const Range these(items_, task, tasks);
            body(these.first, these.end, thread);
        });
        return status_of(team_);
    }

private:
    static constexpr double value_work = 12;    // the multiply-adds that take as long as one value
    static constexpr double task_values = 4e6;  // a call can be stopped between its tasks

    double work() const { return values_ * value_work; }

    Size items_;
    double values_;
    ScopedTeam team_;
};
