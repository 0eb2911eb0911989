// A set of processors, as a thread's affinity is.
#ifndef MKLPACK_PROCESSORS_H
#define MKLPACK_PROCESSORS_H

#include <pthread.h>
#include <sched.h>

class Processors {
public:
    // Empty if the system will not say. Giving an empty set to a thread changes nothing.
    static Processors of(pthread_t thread) {
        Processors own;
        pthread_getaffinity_np(thread, sizeof own.sets_, own.sets_);
        return own;
    }
    static Processors of_this_thread() { return of(pthread_self()); }

    // The one that this thread is on, or -1.
    static int current() { return sched_getcpu(); }

    void give_to(pthread_t thread) const { pthread_setaffinity_np(thread, sizeof sets_, sets_); }
    void add(int number) { CPU_SET_S(number, sizeof sets_, sets_); }
    int count() const { return CPU_COUNT_S(sizeof sets_, sets_); }

    Processors with(Processors other) const {
        CPU_OR_S(sizeof sets_, other.sets_, other.sets_, sets_);
        return other;
    }

    Processors without(int number) const {
        Processors rest = *this;
        CPU_CLR_S(number, sizeof sets_, rest.sets_);
        return rest;
    }

private:
    cpu_set_t sets_[8] = {};  // 8,192 processors, which is Linux's most
};

#endif
