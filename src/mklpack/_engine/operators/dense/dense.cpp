// A whole product with its bias and activation, and how threads share it.
#include "_engine/weights/matrix.h"

namespace {

constexpr Size most_rows = 132;      // that pass over the weights together; one span of them stays in L2 meanwhile
constexpr double steal_work = 4e6;   // the multiply-adds that pay for moving a task's weights to another core's cache

struct Activate {
    const Backend& backend;
    const Activation& activation;
    Rows c, y;

    static void tile(const void* context, const Tile* tile) {
        const Activate& f = *static_cast<const Activate*>(context);
        const Size offset = tile->unit * f.backend.kernels->itemsize;
        for (Size row = 0; row < tile->rows; ++row) {
            f.backend.kernels->activations->forward(&f.activation, f.backend.math, row_at(f.c, row) + offset,
                                                    row_at(f.y, row) + offset, tile->units);
        }
    }
};

bool columns_divide_well(const Matrix& w, Size threads) {
    return 9 * std::min(divide_up(w.blocks, threads) * w.block_units, w.units) * threads <= 10 * w.units;
}

}  // namespace

int mp_multiply(const Matrix* matrix, const Dense* dense, const Threads* threads) {
    const Matrix& w = *matrix;
    const Dense& d = *dense;
    if (d.rows == 0 || w.blocks == 0) return MP_OK;
    // Fewer than four rows wait for the weights, and take about as long as four.
    const double work = values_in(w) * double(std::max<Size>(d.rows, 4));
    ScopedTeam team(threads, threads_for_product(threads, work), false, work);
    const Size narrowed = narrowed_stride(w.backend.format, w.k);

    Size row_parts = divide_up(d.rows, most_rows), column_parts = 1, run = 1;
    if (team.size > 1) {
        // Whoever multiplies a row narrows it, so rows that need it are shared out where there are enough.
        if (d.rows >= 8 * team.size && (!columns_divide_well(w, team.size) || (narrowed && d.rows >= 24 * team.size))) {
            row_parts = round_up(row_parts, team.size);
        } else {
            // Each thread keeps the same columns from call to call, and with them its cache.
            const Size sharing = std::min<Size>(team.size, w.blocks);
            if (!narrowed)
                run = Size(
                    std::clamp(work / double(sharing) / steal_work, 1.0, std::min(4.0, double(w.blocks / sharing))));
            column_parts = sharing * run;
        }
    }
    const Size height = d.rows / row_parts, taller = d.rows % row_parts, scratch_bytes = (height + 1) * narrowed;
    const Block scratch = narrowed ? new_block(team.size, scratch_bytes) : nullptr;
    if (narrowed && !scratch) return MP_NO_MEMORY;
    const bool activates = d.y.data && (d.activation.kind != ACT_IDENTITY || d.y.data != d.c.data);

    for (Size done = 0, most = TEAM_MOST_TASKS / column_parts; done < row_parts; done += most) {
        const Size parts = std::min(most, row_parts - done);
        run_tasks(team, parts * column_parts, [&](Size index, int thread) {
            Size column_part = index / parts;
            if (d.descending) column_part += run - 1 - 2 * (column_part % run);
            const Size part = done + index % parts, row = part * height + std::min(part, taller),
                       rows = height + (part < taller);
            const Activate activate{w.backend, d.activation, submatrix(d.c, row), submatrix(d.y, row)};
            const Rows a = narrow(w, submatrix(d.a, row), rows, {scratch.get() + thread * scratch_bytes, narrowed});
            multiply_blocks(w, {rows, a, activate.c, d.bias, d.accumulate != 0, d.descending != 0, false,
                                activates ? Activate::tile : nullptr, &activate},
                            Range(w.blocks, column_part, column_parts));
        });
    }
    return team.status();
}
