#include "_engine/operators/dense/product.h"

namespace dense {
namespace {

constexpr Size most_rows = 132;     // that pass over the weights together; one span of them stays in L2 meanwhile
constexpr double steal_work = 4e6;  // the multiply-adds that pay for moving a task's weights to another core's cache

// A product is written to `z`, and each tile is activated into `y` while it is in cache.
struct Results {
    const Backend& backend;
    const Activation& activation;
    Rows z, y;

    Results(const Matrix& w, const DenseCall& call, Size row)
        : backend(w.backend),
          activation(call.activation),
          z(submatrix(call.z.data ? call.z : call.y, row)),
          y(submatrix(call.y, row)) {}

    bool need_finishing() const { return activation.kind != ACT_IDENTITY || y.data != z.data; }

    static void finish(const void* context, const Tile* tile) {
        const Results& r = *static_cast<const Results*>(context);
        const Size offset = tile->unit * r.backend.kernels->itemsize;
        for (Size row = 0; row < tile->rows; ++row) {
            r.backend.kernels->activations->forward(&r.activation, r.backend.math, row_at(r.z, row) + offset,
                                                    row_at(r.y, row) + offset, tile->units);
        }
    }
};

bool columns_divide_well(Size units, Size block_units, Size threads) {
    const Size widest_share = std::min(divide_up(divide_up(units, block_units), threads) * block_units, units);
    return 9 * widest_share * threads <= 10 * units;
}

// ---- Weights that are ready to multiply by: packed ones, and live ones for a few rows ----

int multiply_ready(const Matrix& w, const DenseCall& call, bool descending, ScopedTeam& team, double work) {
    const Size narrowed = w.packed ? narrowed_stride(w.backend.format, w.k) : 0;
    Size row_parts = divide_up(call.rows, most_rows), column_parts = 1, run = 1;
    if (team.size > 1) {
        // Whoever multiplies a row narrows it, so rows that need it are shared out where there are enough.
        const bool prefers_rows =
            !columns_divide_well(w.units, w.block_units, team.size) || (narrowed && call.rows >= 24 * team.size);
        if (call.rows >= 8 * team.size && prefers_rows) {
            row_parts = round_up(row_parts, team.size);
        } else {
            // Each thread keeps the same columns from call to call, and with them its cache.
            const Size sharing = std::min<Size>(team.size, w.blocks);
            const double longest_run = std::min(4.0, double(w.blocks / sharing));
            if (!narrowed) run = Size(std::clamp(work / double(sharing) / steal_work, 1.0, longest_run));
            column_parts = sharing * run;
        }
    }
    const Size height = call.rows / row_parts, taller = call.rows % row_parts, scratch_bytes = (height + 1) * narrowed;
    const Block scratch = narrowed ? new_block(team.size, scratch_bytes) : nullptr;
    if (narrowed && !scratch) return MP_NO_MEMORY;

    run_tasks(team, row_parts * column_parts, [&](Size index, int thread) {
        Size column_part = index / row_parts;
        if (descending) column_part += run - 1 - 2 * (column_part % run);
        const Size part = index % row_parts, row = part * height + std::min(part, taller);
        const Size rows = height + (part < taller);
        const Results results(w, call, row);
        Rows x = submatrix(call.x, row);
        if (narrowed) x = narrow(w, x, rows, {scratch.get() + thread * scratch_bytes, narrowed});
        multiply_blocks(w, {rows, x, results.z, call.bias, call.accumulate != 0, descending, false,
                            results.need_finishing() ? Results::finish : nullptr, &results},
                        Range(w.blocks, column_part, column_parts));
    });
    return status_of(team);
}

// ---- Live weights for many rows: a piece is packed, all the rows pass over it, and the next takes its place ----

// Up to this many rows, reading live weights once for every few rows beats packing them.
Size most_unpacked_rows(const Matrix& w) { return w.transposed ? 8 : 4; }

constexpr Size piece_depth = 512;  // the span of Floats, so the bits are those that packed weights give

// A piece for one pass of rows stays in L2. For several passes it is wider, since each piece reads all of x again.
Size piece_units(const Matrix& w, Size rows, Size depth) {
    const Size bytes = rows <= most_rows ? 128 * 1024 : 1024 * 1024;
    const Size block = w.backend.kernels->format->block_columns;
    return std::max(block, bytes / (depth * itemsize_of(w)) / block * block);
}

struct LiveProduct {
    const Matrix& w;
    const DenseCall& call;
    Size depth, width;  // of a piece

    void multiply_piece(Range rows, Size input, Size unit, Size units, char* packed) const {
        const Kernels& kernels = *w.backend.kernels;
        const Size item = kernels.itemsize, inputs = std::min(depth, w.k - input);
        const Rows values = w.transposed ? submatrix(w.plain, 0, input * item) : submatrix(w.plain, input);
        const Plain piece{values, w.transposed, inputs, 1, w.units, unit, units};
        const char* bias = call.bias ? static_cast<const char*>(call.bias) + unit * item : nullptr;
        if (packed) kernels.pack_plain(&piece, packed);

        for (Size pass = 0, passes = packed ? divide_up(rows.size(), most_rows) : 1; pass < passes; ++pass) {
            const Range these(rows.size(), pass, passes);
            const Size row = rows.first + these.first;
            const Results results(w, call, row);
            const Product product{packed, these.size(), inputs, units, submatrix(call.x, row, input * item),
                                  submatrix(results.z, 0, unit * item), bias, call.accumulate || input > 0, false};
            if (packed) kernels.format->multiply(&product);
            else w.backend.unpacked(&piece, &product);
            const Tile tile{0, these.size(), unit, units};
            if (input + inputs == w.k && results.need_finishing()) Results::finish(&results, &tile);
        }
    }
};

int multiply_live(const Matrix& w, const DenseCall& call, ScopedTeam& team) {
    const Format& format = *w.backend.kernels->format;
    // Threads that share columns pack different weights. Those that share rows each pack them all.
    const Size blocks = divide_up(w.units, format.block_columns);
    const bool by_rows = call.rows >= 8 * team.size && !columns_divide_well(w.units, format.block_columns, team.size);
    const Size column_parts = by_rows ? 1 : std::min<Size>(team.size, blocks);
    // So many rows pay for their packing many times over, and leave chances to stop.
    const Size row_parts = round_up(divide_up(call.rows, 32 * most_rows), by_rows ? team.size : 1);

    const bool packs = !w.backend.unpacked;
    const Size depth = packs ? even_share(w.k, piece_depth) : w.k;
    const Size width = packs ? piece_units(w, divide_up(call.rows, row_parts), depth) : 2048;
    const Size piece_bytes = packs ? Size(format.packed_bytes(depth, std::min(width, w.units))) : 0;
    const Block pieces = new_block(team.size, piece_bytes);
    if (!pieces) return MP_NO_MEMORY;

    const LiveProduct product{w, call, depth, width};
    run_tasks(team, row_parts * column_parts, [&](Size index, int thread) {
        const Range rows(call.rows, index % row_parts, row_parts), share(blocks, index / row_parts, column_parts);
        const Size end = std::min(share.end * format.block_columns, w.units);
        char* packed = packs ? pieces.get() + thread * piece_bytes : nullptr;
        for (Size unit = share.first * format.block_columns; unit < end; unit += width) {
            for (Size input = 0; input < w.k && !mp_team_stopped(&team, thread); input += depth)
                product.multiply_piece(rows, input, unit, std::min(width, end - unit), packed);
        }
    });
    return status_of(team);
}

}  // namespace
}  // namespace dense

int multiply_rows(const Matrix& w, const DenseCall& call, bool descending, const Threads* threads) {
    if (call.rows == 0 || w.blocks == 0) return MP_OK;
    // Fewer than four rows wait for the weights, and take about as long as four.
    const double work = values_in(w) * double(std::max<Size>(call.rows, 4));
    ScopedTeam team(threads, threads_for_product(threads, work), false, work);
    if (!w.packed && w.k > 0 && call.rows > dense::most_unpacked_rows(w)) return dense::multiply_live(w, call, team);
    return dense::multiply_ready(w, call, descending, team, work);
}
