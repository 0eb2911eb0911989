// Sizes, matrices of rows, and owned memory, for all of the engine.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>

#include "_engine/engine.h"
#include "_engine/system/blocks.h"

using Size = ptrdiff_t;

constexpr Size line_bytes = 64;

constexpr Size divide_up(Size n, Size by) { return (n + by - 1) / by; }
constexpr Size round_up(Size n, Size to) { return divide_up(n, to) * to; }
// The size of the fewest equal parts of n > 0 that are at most `most`. The last may be smaller.
constexpr Size even_share(Size n, Size most) { return divide_up(n, divide_up(n, most)); }

// Part `part` of n things that are cut into `parts` nearly equal runs.
struct Range {
    Size first, end;
    Range(Size n, Size part, Size parts)
        : first(parts == 1 ? 0 : n * part / parts), end(parts == 1 ? n : n * (part + 1) / parts) {}
    Size size() const { return end - first; }
};

// Whole cache lines, and never a count that would put all the rows of a tile in the same few cache sets.
constexpr Size stride_for(Size bytes) {
    const Size lines = divide_up(bytes, line_bytes);
    return (lines + (lines > 0 && lines % 8 == 0)) * line_bytes;
}

inline char* row_at(Rows m, Size row) { return m.data + row * m.stride; }

// The part of a matrix that starts at `row`, `offset` bytes in. What is absent stays so.
inline Rows submatrix(Rows m, Size row, Size offset = 0) {
    return {m.data ? row_at(m, row) + offset : nullptr, m.stride};
}

// So many bytes into an array. What is absent stays so.
inline char* bytes_on(void* data, Size bytes) { return data ? static_cast<char*>(data) + bytes : nullptr; }
inline const char* bytes_on(const void* data, Size bytes) { return bytes_on(const_cast<void*>(data), bytes); }

// From NULL, zeros.
inline void copy_row(char* to, const char* from, Size bytes) {
    if (from) std::memcpy(to, from, size_t(bytes));
    else std::memset(to, 0, size_t(bytes));
}

struct FreeBlock {
    void operator()(char* block) const { mp_block_free(block); }
};
using Block = std::unique_ptr<char, FreeBlock>;

// Empty if there is no memory, or the size is beyond any address space.
inline Block new_block(Size count, Size each = 1, bool sparse = false) {
    Size bytes;
    if (__builtin_mul_overflow(count, each, &bytes) || bytes < 0) return nullptr;
    return Block(static_cast<char*>(mp_block_new(size_t(bytes), sparse)));
}

// The threads that a product of so many multiply-adds should ask for.
inline int threads_for_product(const Threads* threads, double work) {
    return mp_threads_for(threads->lender && threads->lender->eager ? 8 * work : work);
}

// The same threads, for work that must not be left half done.
inline Threads never_stopped(const Threads* threads) { return {threads->count, threads->lender, nullptr}; }

inline int status_of(const Team& team) { return team.stopped ? MP_STOPPED : MP_OK; }

// Takes a call's threads for as long as it lives.
struct ScopedTeam : Team {
    ScopedTeam(const Threads* threads, int wanted, bool flush) { mp_team_begin(this, threads, wanted, flush); }
    // For a call that may be short: `work` is in multiply-adds.
    ScopedTeam(const Threads* threads, int wanted, bool flush, double work)
        : ScopedTeam(threads, wanted > 1 && threads->lender && mp_lenders_rest(work) ? 1 : wanted, flush) {}
    // With as many threads as that work is worth.
    ScopedTeam(const Threads* threads, double work) : ScopedTeam(threads, mp_threads_for(work), false, work) {}
    ScopedTeam(const ScopedTeam&) = delete;
    ~ScopedTeam() { mp_team_end(this); }
};

// body(index, thread) for each index below count, however many.
template <class Body>
void run_tasks(Team& team, Size count, Body body) {
    struct Batch {
        Body body;
        Size first;
    } batch{body, 0};
    const Task task = [](void* context, Size index, int thread) {
        Batch& batch = *static_cast<Batch*>(context);
        batch.body(batch.first + index, thread);
    };
    for (; batch.first < count; batch.first += TEAM_MOST_TASKS)
        mp_team_run(&team, task, &batch, std::min<Size>(TEAM_MOST_TASKS, count - batch.first));
}

// The same for a body that returns false if memory ran out. Returns the call's status.
template <class Body>
int try_tasks(Team& team, Size count, Body body) {
    bool failed = false;
    run_tasks(team, count, [&](Size index, int thread) {
        if (!body(index, thread)) __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
    });
    return failed ? MP_NO_MEMORY : status_of(team);
}
