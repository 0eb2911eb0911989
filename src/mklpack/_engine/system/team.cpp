#include "_engine/system/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>
#include <thread>

#include "_engine/system/float_mode.h"
#include "_engine/system/processors.h"
#include "_engine/system/spin.h"
#include "_engine/system/system.h"

namespace {

using namespace std::chrono_literals;

constexpr auto poll_interval = 200ms;
constexpr int64_t poll_nanoseconds = std::chrono::nanoseconds(poll_interval).count();

// Several times what it costs to wake a worker.
constexpr double work_per_thread = 1e6;

// A lender is late if it keeps the caller waiting this much longer than the caller worked. Once may be chance. If it is
// late again soon, calls of up to `short_work` multiply-adds borrow nothing for twenty times the delay.
constexpr int64_t late_nanoseconds = 1000000, soon_nanoseconds = 10000000;
constexpr int64_t rest_per_delay = 20, longest_rest_nanoseconds = 200000000;
constexpr double short_work = 5e7;
std::atomic<int64_t> lenders_rest_until{0};

// A place for one thread to wait until another has made a condition true.
class Waiter {
public:
    // Returns false if the condition is still false after `patience` asleep.
    template <class Condition>
    bool wait(Condition ready, std::chrono::milliseconds patience) {
        for (int64_t start = 0;;) {
            for (int i = 0; i < 32; ++i, relax())
                if (ready()) return true;
            if (!start) start = mp_now();
            const std::chrono::nanoseconds waited(mp_now() - start);
            if (waited > spin_limit) break;
            if (waited > spin_alone) std::this_thread::yield();
        }
        const int64_t until = mp_now() + std::chrono::nanoseconds(patience).count();
        // asleep_ is set again after each wake-up: one that came too late to find work has cleared it.
        for (asleep_ = true; !ready(); asleep_ = true) {
            const int64_t left = until - mp_now();
            if (left <= 0) break;
            sleep_on(&asleep_, left);
        }
        asleep_ = false;
        return ready();
    }

    bool asleep() const { return asleep_; }

    void wake() {
        if (asleep_ && asleep_.exchange(false)) wake_sleeper(&asleep_);
    }

private:
    std::atomic<int> asleep_{false};  // the system waits on a 32-bit word
};

Processors also_allowed;

// OpenMP may have tied the caller to one processor, which its workers would inherit.
void untie(SystemThread worker) {
    if (also_allowed.count()) Processors::of_this_thread().with(also_allowed).give_to(worker);
}

// The tasks of a thread's share that nobody has started. The team's size rides along so that a worker left over
// from a larger team cannot join a smaller one.
struct Share {
    uint64_t first : 24, end : 24, threads : 16;
};

struct Pool;

struct alignas(128) Seat {
    std::atomic<Share> share{Share{0, 0, 0}};
    Pool* pool = nullptr;
    SystemThread id = 0;
    bool crowds = false;  // it has been found on the caller's processor
    alignas(64) Waiter waiter;
    std::atomic<int> processor{-1};  // where it was last seen

    void note_processor() {
        if (const int here = current_processor(); here != processor.load(std::memory_order_relaxed)) processor = here;
    }

    // Some schedulers wake a thread on the waker's processor, and leave it there for many milliseconds while another
    // is idle. A worker to which that has happened is barred from that processor for the moment of waking.
    void wake_elsewhere(int callers) {
        const bool beside = callers >= 0 && processor.load(std::memory_order_relaxed) == callers;
        crowds |= beside;
        if (!beside && !(crowds && waiter.asleep())) return waiter.wake();
        const Processors allowed = Processors::of(id);
        allowed.without(callers).give_to(id);
        processor = -1;
        waiter.wake();
        allowed.give_to(id);
    }
};

struct Pool {
    // Read only by a thread that holds a task, so the batch cannot end, nor these change, meanwhile.
    Team* team = nullptr;
    Task task = nullptr;
    void* context = nullptr;
    uint64_t mode = 0;

    alignas(128) std::atomic<ptrdiff_t> unfinished{0};
    alignas(128) int threads = 1;
    Seat seats[TEAM_MOST_THREADS];

    // The owner takes from the front and others from the back. Returns the team's size, or 0 for no task.
    int claim(int seat, int thread, ptrdiff_t& index) {
        Share share = seats[seat].share.load();
        while (share.first < share.end && thread < int(share.threads)) {
            Share rest = share;
            index = seat == thread ? rest.first++ : --rest.end;
            if (seats[seat].share.compare_exchange_weak(share, rest)) return int(share.threads);
        }
        return 0;
    }

    void work(int thread, int size) {
        for (int other = 0; other < size; ++other) {
            ptrdiff_t index, done = 0;
            while (const int current = claim((thread + other) % size, thread, index)) {
                if (other == 0) size = current;
                if (thread && float_mode() != mode) set_float_mode(mode);
                if (done == 0 || !mp_team_stopped(team, thread)) task(context, index, thread);
                ++done;
            }
            if (done && unfinished.fetch_sub(done) == done && thread) seats[0].waiter.wake();
        }
    }

    static void* serve(void* argument) {
        Seat& seat = *static_cast<Seat*>(argument);
        const int thread = int(&seat - seat.pool->seats);
        const auto has_work = [&] {
            seat.note_processor();
            const Share share = seat.share.load();
            return share.first < share.end;
        };
        for (;;)
            if (seat.waiter.wait(has_work, 1h)) seat.pool->work(thread, thread + 1);
    }

    // Returns how many threads there are to be had, the caller included.
    int grow(int wanted) {
        if (threads >= wanted) return wanted;
        for (; threads < wanted; ++threads) {
            Seat& seat = seats[threads];
            seat.pool = this;
            if (!start_thread(&seat.id, serve, &seat)) break;
            untie(seat.id);
        }
        return threads;
    }
};

// Never destroyed: workers may outlive static destructors. Only the thread that set `taken` touches `pool`.
Pool* pool = nullptr;
std::atomic<bool> taken{false};

// A forked child has none of the workers, so it starts a pool of its own.
[[maybe_unused]] const int fork_handler = mp_at_fork(nullptr, nullptr, [] {
    pool = nullptr;
    taken = false;
});

// A batch of tasks on another runtime's threads. A task whose thread has not come is taken by one that has.
struct Loan {
    Team* team;
    Task task;
    void* context;
    ptrdiff_t count;
    int threads;
    uint64_t mode;
    SystemThread caller;
    int64_t worked;  // by the caller, in nanoseconds
    struct alignas(64) {
        std::atomic<ptrdiff_t> taken;
    } shares[TEAM_MOST_THREADS];

    static void work(void* argument, size_t index) {
        Loan& loan = *static_cast<Loan*>(argument);
        const int thread = int(index);
        const uint64_t theirs = float_mode();
        const int64_t start = mp_this_thread() == loan.caller ? mp_now() : 0;
        set_float_mode(loan.mode);
        for (int other = 0; other < loan.threads; ++other) {
            const int owner = (thread + other) % loan.threads;
            const ptrdiff_t first = loan.count * owner / loan.threads, end = loan.count * (owner + 1) / loan.threads;
            std::atomic<ptrdiff_t>& taken = loan.shares[owner].taken;
            for (ptrdiff_t i;
                 first + taken < end && (i = first + taken++) < end && !mp_team_stopped(loan.team, thread);)
                loan.task(loan.context, i, thread);
        }
        set_float_mode(theirs);
        if (start) loan.worked += mp_now() - start;
    }
};

__attribute__((noinline)) void run_borrowed(Team* team, Task task, void* context, ptrdiff_t count, int size) {
    Loan loan;
    loan.team = team, loan.task = task, loan.context = context, loan.count = count, loan.threads = size;
    loan.mode = float_mode(), loan.caller = mp_this_thread(), loan.worked = 0;
    for (int t = 0; t < size; ++t) loan.shares[t].taken.store(0, std::memory_order_relaxed);
    set_float_mode(team->callers_mode);  // a thread that the lender starts now would inherit ours
    const int64_t start = mp_now();
    team->lender->run(team->lender->context, size, Loan::work, &loan);
    const int64_t end = mp_now(), delay = end - start - 2 * loan.worked;
    if (delay > late_nanoseconds && loan.worked) {
        const bool again = start < lenders_rest_until + soon_nanoseconds;
        lenders_rest_until = end + (again ? std::min(rest_per_delay * delay, longest_rest_nanoseconds) : 0);
    }
    set_float_mode(loan.mode);
}

}  // namespace

int mp_threads_for(double work) {
    return work < TEAM_MOST_THREADS * work_per_thread ? int(work / work_per_thread) : int(TEAM_MOST_THREADS);
}

void mp_team_begin(Team* team, const Threads* threads, int wanted, int flush) {
    *team = Team{1, 0, threads->lender, threads->poll, 0, float_mode()};
    wanted = std::min({wanted, threads->count, int(TEAM_MOST_THREADS)});
    if (wanted > 1 && team->lender) {
        team->size = wanted;
    } else if (wanted > 1 && !taken.exchange(true)) {
        if (!pool) pool = new (std::nothrow) Pool;
        if (pool) team->size = pool->grow(wanted);
        if (team->size == 1) taken = false;
    }
    if (flush) set_float_mode(team->callers_mode | flush_subnormals);
}

int mp_lenders_rest(double work) {
    return work <= short_work && mp_now() < lenders_rest_until.load(std::memory_order_relaxed);
}

void mp_team_run(Team* team, Task task, void* context, ptrdiff_t count) {
    if (__atomic_load_n(&team->stopped, __ATOMIC_RELAXED)) return;
    const int size = int(count < team->size ? count : team->size);
    if (size > 1 && team->lender) return run_borrowed(team, task, context, count, size);
    if (size <= 1 || !pool) {
        for (ptrdiff_t i = 0; i < count && !(i && mp_team_stopped(team, 0)); ++i) task(context, i, 0);
        return;
    }
    Pool& p = *pool;
    p.team = team, p.task = task, p.context = context, p.mode = float_mode();
    p.unfinished.store(count, std::memory_order_relaxed);
    for (int t = size - 1, here = current_processor(); t >= 0; --t) {
        p.seats[t].share = Share{uint64_t(count * t / size), uint64_t(count * (t + 1) / size), uint64_t(size)};
        if (t) p.seats[t].wake_elsewhere(here);
    }
    p.work(0, size);
    while (!p.seats[0].waiter.wait([&] { return p.unfinished == 0; }, poll_interval)) mp_team_stopped(team, 0);
}

int mp_team_stopped(Team* team, int thread) {
    if (__atomic_load_n(&team->stopped, __ATOMIC_RELAXED)) return 1;
    if (thread || !team->poll) return 0;
    const int64_t time = roughly_now();
    if (!team->next_poll) team->next_poll = time + poll_nanoseconds;
    if (time < team->next_poll) return 0;
    const uint64_t mode = float_mode();
    set_float_mode(team->callers_mode);
    const int stop = team->poll();
    set_float_mode(mode);
    __atomic_store_n(&team->stopped, stop, __ATOMIC_RELAXED);
    team->next_poll = time + poll_nanoseconds;
    return stop;
}

void mp_team_end(Team* team) {
    if (float_mode() != team->callers_mode) set_float_mode(team->callers_mode);
    if (team->size > 1 && !team->lender) taken = false;
}

void mp_team_allow_processor(int number) { also_allowed.add(number); }
