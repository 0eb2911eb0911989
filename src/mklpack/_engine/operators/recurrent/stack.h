// A stack's options with all that follows from them, and its weights.
#pragma once

#include <atomic>

#include "_engine/weights/matrix.h"
#include "_engine/operators/recurrent/plan.h"

enum Pass { FORWARD, BACKWARD };

struct RecurrentStack {
    RecurrentDescription options;
    Backend backend;
    const Format* first_input;
    Cell cells[2];  // of the first layer, and of the others
    Size directions, outputs, itemsize;
    Size arrays[2];                  // how many parameters a sweep of each has
    Size strides[2][STEP_BUFFERS];   // for each Pass
    Size narrowed_operand, narrowed_input;  // strides; 0 where nothing is narrowed
    Costs costs[2];                  // for each Pass
    Size unplanned[2];               // unplanned_batch, with one thread and with more

    const Cell& cell(Size layer) const { return cells[layer > 0]; }
    const RecurrentKernels& kernels() const { return *backend.kernels->recurrent; }
    // A forward pass fixes the lanes of its backward ones, and so plans for a step that is as hard to share as theirs.
    Costs training_costs() const {
        Costs both = costs[FORWARD];
        both.blocks = std::min(both.blocks, costs[BACKWARD].blocks);
        both.operand_bytes = (both.operand_bytes + costs[BACKWARD].operand_bytes) / 2;
        return both;
    }
    Size sweeps() const { return options.layers * directions; }
    // A layer's x, which for an input that is already projected has every gate.
    Size features(Size layer) const {
        return layer ? directions * outputs : options.inputs ? options.inputs : cells[0].gates * options.hidden;
    }
    // Where a parameter is in the list that mp_weights_new takes, or -1.
    Size array_index(Size layer, Size direction, int parameter) const;
};

// One direction of one layer, ready for one Pass.
struct Sweep {
    Constants constants;
    Matrix input;  // its k is 0 if the input is already projected
    Matrix matrices[MOST_MATRICES];
};

// The sweeps of a whole stack, in the order of a State.
class Sweeps {
public:
    // Packs every matrix; or with a workload, those that it would pay to. See `status`.
    Sweeps(const RecurrentStack& stack, const void* const* arrays, Pass pass, const Workload* once,
           const Threads* threads);
    Sweeps(const Sweeps&) = delete;
    ~Sweeps();

    const Sweep& operator[](Size index) const { return reinterpret_cast<const Sweep*>(memory_.get())[index]; }
    int status = MP_NO_MEMORY;

private:
    Block memory_;
    Size count_ = 0;
};

struct RecurrentWeights {
    const RecurrentStack* stack;
    const void* const* arrays;
    bool packs;
    mutable Sweeps* packed[2];          // for each Pass; backward's is made on first use
    mutable int packing_process;        // see once.h
    mutable std::atomic<bool> flipped;  // the next call starts at the other end of each matrix; it changes no result

    // NULL if there is no memory.
    const Sweeps* packed_for(Pass pass, const Threads* threads) const;
};
