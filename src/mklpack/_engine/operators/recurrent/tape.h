// What a forward pass keeps for backward, and the dropout masks, which are drawn again instead of being kept.
#pragma once

#include "_engine/operators/recurrent/schedule.h"
#include "_engine/operators/recurrent/stack.h"

struct Dropout {
    double between_layers, recurrent;
    uint64_t seed;

    // The key of a mask depends on the caller's numbering alone, and so not on the plan.
    uint64_t output_key(Size layer, Size sequence, Size time) const {
        return mix(mix(mix(seed, 2 * layer), sequence), time);
    }
    uint64_t recurrent_key(Size sweep, Size sequence) const { return mix(mix(seed, 2 * sweep + 1), sequence); }

private:
    // SplitMix64's output for that position in the stream that starts at `state`.
    static uint64_t mix(uint64_t state, Size position) {
        uint64_t z = state + (uint64_t(position) + 1) * 0x9e3779b97f4a7c15;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        z = (z ^ z >> 27) * 0x94d049bb133111eb;
        return z ^ z >> 31;
    }
};

// Matrices that are allocated one by one, so that each can come back from the cache of blocks.
class Matrices {
public:
    explicit Matrices(Size count);
    Matrices(const Matrices&) = delete;
    ~Matrices();

    // Without memory it sets `failed`. A width of 0 leaves the matrix absent.
    void allocate(Size index, Size rows, Size row_bytes);
    Rows operator[](Size index) const { return reinterpret_cast<const Rows*>(list_.get())[index]; }

    bool failed;

private:
    Block list_;
    Size count_;
};

struct RecurrentTape {
    RecurrentTape(const RecurrentStack& stack, const RecurrentCall& call);

    Block batch_arrays;  // the schedule's copies of the caller's
    Schedule schedule;
    Size lanes = 1;  // of the plan that ordered the rows
    Dropout dropout;
    Matrices kept;
    Block resets;  // a byte for each row, if the call had any
    bool failed;

    // A layer's directions share TAPE_X.
    Rows field(const RecurrentStack& stack, Size sweep, int which) const {
        if (which == TAPE_X) sweep -= sweep % stack.directions;
        if (which == TAPE_OPERAND && !(dropout.recurrent > 0)) which = TAPE_H;
        return kept[sweep * TAPE_KEPT + which];
    }
};
