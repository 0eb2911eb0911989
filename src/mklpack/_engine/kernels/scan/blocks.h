// Takes a state-space scan through a sequence, a block of steps at a time, in either direction.
//
// Going back, a first sweep keeps the state before each block, and each block is then computed again from that. So only
// one state in `block_steps` is ever held, for one part, and nothing is kept from the forward pass.
//
// A Scan has the sheets `state` and `dstate`, of `state_rows` rows in a layout of its own, and these methods:
//     prepare(call, part)                     reads the parameters
//     read_state(sheet, array), write_state   move a state from and to the caller's (N, D, S)
//     forward(step, count, ends, outputs)     advances `state` over a block, and writes y if asked
//     backward(gradients, step, count, ends)  from `state`, which it may spoil, takes `dstate` back over a block
//     finish(gradients)                       writes the parameters' gradients
#pragma once

#include "_engine/kernels/scan/sheets.h"

namespace MKLPACK_ISA::scans {

// What a scan may spare itself in the first block of a sequence and in the last.
struct Ends {
    bool from_zeros;  // the state before the block is zeros, and its gradient is not wanted
    bool to_nothing;  // the state after it is not wanted, and has a gradient of zeros
};

// Where the run of steps that starts at `first` ends: no state passes from one run to the next.
inline Size end_of_segment(const ScanDescription& d, const ScanCall& call, Size sequence, Size first) {
    if (!call.segments) return d.steps;
    const int64_t* numbers = call.segments + sequence * d.steps;
    Size end = lesser(first + 1, d.steps);
    while (end < d.steps && numbers[end] == numbers[first]) ++end;
    return end;
}

template <class T, class Scan>
struct Blocks {
    static Size scratch_bytes(const ScanDescription& d, Size count, bool backward) {
        Arena<T> arena(nullptr);
        const Scan scan(d, count, backward, arena);
        if (backward) arena.values(divide_up(d.steps, block_steps) * scan.state_rows * scan.state.stride);
        return arena.bytes();
    }

    static void forward(const ScanDescription& d, const ScanCall& call, const ScanPart& part) {
        Arena<T> arena(part.scratch);
        Scan scan(d, part.count, false, arena);
        scan.prepare(call, part);
        scan.read_state(scan.state, call.initial);
        for (Size first = 0, end; first < d.steps; first = end) {
            end = end_of_segment(d, call, part.sequence, first);
            if (first) scan.state.clear(scan.state_rows);
            const bool given = first == 0 && call.initial, wanted = end == d.steps && call.final;
            for (Size step = first; step < end; step += block_steps) {
                if (mp_team_stopped(part.team, part.thread)) return;
                const Ends ends{step == first && !given, step + block_steps >= end && !wanted};
                scan.forward(step, lesser(block_steps, end - step), ends, true);
            }
        }
        if (call.final) scan.write_state(call.final, scan.state);
    }

    static void backward(const ScanDescription& d, const ScanCall& call, const ScanGradients& gradients,
                         const ScanPart& part) {
        Arena<T> arena(part.scratch);
        Scan scan(d, part.count, true, arena);
        const Size state_size = scan.state_rows * scan.state.stride;
        T* const kept = arena.values(divide_up(d.steps, block_steps) * state_size);
        scan.prepare(call, part);
        Size first = 0;
        do {
            const Size end = end_of_segment(d, call, part.sequence, first);
            const Size blocks = divide_up(end - first, block_steps);
            scan.read_state(scan.state, first == 0 ? call.initial : nullptr);
            for (Size block = 0; block + 1 < blocks; ++block) {
                if (mp_team_stopped(part.team, part.thread)) return;
                memcpy(kept + block * state_size, scan.state.data, size_t(state_size) * sizeof(T));
                scan.forward(first + block * block_steps, block_steps, Ends{}, false);
            }
            scan.read_state(scan.dstate, end == d.steps ? gradients.final : nullptr);
            const bool given = first == 0 && (call.initial || gradients.initial);
            const bool wanted = end == d.steps && gradients.final;
            T* const own = scan.state.data;
            for (Size block = blocks - 1; block >= 0; --block) {
                if (mp_team_stopped(part.team, part.thread)) return;
                const Size step = first + block * block_steps;
                if (block + 1 < blocks) scan.state.data = kept + block * state_size;
                const Ends ends{block == 0 && !given, block + 1 == blocks && !wanted};
                scan.backward(gradients, step, lesser(block_steps, end - step), ends);
            }
            scan.state.data = own;
            if (first == 0 && gradients.initial) scan.write_state(gradients.initial, scan.dstate);
            first = end;
        } while (first < d.steps);
        scan.finish(gradients);
    }

    static constexpr StateSpaceKernels kernels{scratch_bytes, forward, backward};
};

}  // namespace MKLPACK_ISA::scans
