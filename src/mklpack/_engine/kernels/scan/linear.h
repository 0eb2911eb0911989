// The linear scan. Channels lie along the lanes.
#pragma once

#include "_engine/kernels/scan/sheets.h"

namespace MKLPACK_ISA::scans {

template <class T>
struct LinearScan {
    // Steps by channels, and one row that is carried from block to block.
    Sheet<T> a, b, before, carried;

    LinearScan(Size count, Arena<T>& arena)
        : a(arena.sheet(block_steps, count)), b(arena.sheet(block_steps, count)),
          before(arena.sheet(block_steps, count)), carried(arena.sheet(1, count)) {}

    static Size scratch_bytes(const LinearScanDescription&, Size count, bool) {
        Arena<T> arena(nullptr);
        const LinearScan unused(count, arena);
        return arena.bytes();
    }

    static void forward(const LinearScanDescription& d, const LinearScanCall& call, const ScanPart& part) {
        Arena<T> arena(part.scratch);
        const auto [a, b, before, carried] = LinearScan(part.count, arena);
        const Size n = part.sequence, first = part.first;
        gather(carried, 1, dense_patch<T>(call.initial, n * d.channels + first, 0), 1, part.count);
        for (Size step = 0; step < d.steps && !mp_team_stopped(part.team, part.thread); step += block_steps) {
            const Size count = lesser(block_steps, d.steps - step);
            gather(a, patch_of(call.a, n, step, first), count, part.count);
            gather(b, patch_of(call.b, n, step, first), count, part.count);
            for (Size v = 0; v < a.width; v += lanes<T>) {
                Vec<T> h = load(carried[0] + v);
                for (Size t = 0; t < count; ++t) store(b[t] + v, h = fma(load(a[t] + v), h, load(b[t] + v)));
                store(carried[0] + v, h);
            }
            scatter(patch_of(call.h, n, step, first), b, count, part.count);
        }
    }

    static void backward(const LinearScanDescription& d, const LinearScanCall& call, const LinearScanGradients& g,
                         const ScanPart& part) {
        Arena<T> arena(part.scratch);
        const auto [a, b, before, carried] = LinearScan(part.count, arena);
        const Size n = part.sequence, first = part.first;
        carried.clear(1);
        for (Size step = round_up(d.steps, block_steps) - block_steps; step >= 0; step -= block_steps) {
            if (mp_team_stopped(part.team, part.thread)) return;
            const Size count = lesser(block_steps, d.steps - step);
            gather(a, patch_of(call.a, n, step, first), count, part.count);
            gather(b, patch_of(g.h, n, step, first), count, part.count);
            const Patch initial = dense_patch<T>(call.initial, n * d.channels + first, 0);
            gather(before, 1, step ? patch_of(call.h, n, step - 1, first) : initial, 1, part.count);
            gather(before.from_row(1), count - 1, patch_of(call.h, n, step, first), count - 1, part.count);
            for (Size v = 0; v < a.width; v += lanes<T>) {
                Vec<T> later = load(carried[0] + v);
                for (Size t = count - 1; t >= 0; --t) {
                    const Vec<T> dh = load(b[t] + v) + later;
                    later = dh * load(a[t] + v);
                    store(b[t] + v, dh), store(a[t] + v, dh * load(before[t] + v));
                }
                store(carried[0] + v, later);
            }
            scatter(patch_of(g.a, n, step, first), a, count, part.count);
            scatter(patch_of(g.b, n, step, first), b, count, part.count);
        }
        scatter(dense_patch<T>(g.initial, n * d.channels + first, 0), carried, 1, part.count);
    }
};

}  // namespace MKLPACK_ISA::scans
