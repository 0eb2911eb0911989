// A set of processors, as a thread's affinity is.
#pragma once

#include <iterator>

#include "_engine/system/system.h"

class Processors {
public:
    // Empty if the system will not say. Giving an empty set to a thread changes nothing.
    static Processors of(SystemThread thread) {
        Processors own;
        mp_get_affinity(thread, &own.mask_);
        return own;
    }
    static Processors of_this_thread() { return of(mp_this_thread()); }

    void give_to(SystemThread thread) const { mp_set_affinity(thread, &mask_); }

    void add(unsigned number) {
        if (number < most) mask_.words[number / 64] |= bit(number);
    }

    int count() const {
        int total = 0;
        for (const uint64_t word : mask_.words) total += __builtin_popcountll(word);
        return total;
    }

    Processors with(Processors other) const {
        for (size_t i = 0; i < std::size(mask_.words); ++i) other.mask_.words[i] |= mask_.words[i];
        return other;
    }

    Processors without(unsigned number) const {
        Processors rest = *this;
        if (number < most) rest.mask_.words[number / 64] &= ~bit(number);
        return rest;
    }

private:
    static constexpr unsigned most = 8 * sizeof(ProcessorMask);
    static uint64_t bit(unsigned number) { return uint64_t(1) << number % 64; }

    ProcessorMask mask_ = {};
};
