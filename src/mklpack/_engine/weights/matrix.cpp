#include "_engine/weights/matrix.h"

namespace {

constexpr Size finish_bytes = 64 * 1024;  // of c, between its product and its finish

// Vector widths are powers of two, and a division would show in a small step.
Size round_to(Size n, Size power_of_two) { return (n + power_of_two - 1) & -power_of_two; }

Size columns_of(const Matrix& w, Size units) {
    return w.gates == 1 ? units : w.gates * round_to(units, w.backend.kernels->lanes);
}

Size whole_lines(Size columns, Size itemsize) {
    return round_to(columns, itemsize == 4 ? line_bytes / 4 : line_bytes / 8);
}

Plain plain_of(const Matrix& w, Size unit, Size units) {
    return {w.plain, w.transposed, w.k, w.gates, w.units, unit, units};
}

// Any format packs a matrix of one gate. This makes such a matrix of several.
void interleave_gates(const Matrix& w, Size unit, Size units, Rows out) {
    const Size lanes = w.backend.kernels->lanes;
    for (Size gate = 0; gate < w.gates; ++gate) {
        for (Size u = 0; u < round_to(units, lanes); ++u) {
            copy_row(row_at(out, u / lanes * w.gates * lanes + gate * lanes + u % lanes),
                     u < units ? row_at(w.plain, gate * w.units + unit + u) : nullptr, w.k * itemsize_of(w));
        }
    }
}

void cut_into_blocks(Matrix& w) {
    w.block_units = w.backend.format->block_columns / (w.gates == 3 ? 4 : w.gates);
    w.blocks = divide_up(w.units, w.block_units);
}

bool allocate(Matrix& w) {
    if ((double(w.k) + 16) * (double(w.units) + 16) * double(w.gates) > 0x1p56) return false;
    const Size bytes = lay_out(w);
    return (w.packed = new_block(bytes, 1, w.backend.format->sparse).release());
}

}  // namespace

Size lay_out(Matrix& w) {
    if (w.k == 0 || w.units == 0) w.backend.format = w.backend.kernels->format;  // MKL refuses empty matrices
    cut_into_blocks(w);
    const Size columns = columns_of(w, std::min(w.block_units, w.units));
    w.block_bytes = round_up(Size(w.backend.format->packed_bytes(w.k, columns)), line_bytes);
    return w.blocks * w.block_bytes;
}

bool pack_blocks(const Matrix& w, Range blocks) {
    const Size item = itemsize_of(w);
    if (!blocks.size()) return true;
    if (w.backend.format == w.backend.kernels->format) {
        const Size unit = blocks.first * w.block_units;
        const Plain plain = plain_of(w, unit, std::min(blocks.end * w.block_units, w.units) - unit);
        w.backend.kernels->pack_plain(&plain, w.packed + blocks.first * w.block_bytes);
        return true;
    }
    const Size stride = stride_for(w.k * item);
    // A format takes one gate, and a narrow one takes each unit's weights in a row.
    const bool turns = !w.transposed && w.backend.format != w.backend.full, copies = turns || w.gates > 1;
    const Block memory = new_block(copies ? columns_of(w, std::min(w.block_units, w.units)) : 0, stride);
    if (!memory) return false;
    const Rows copy{memory.get(), stride};
    for (Size block = blocks.first; block < blocks.end; ++block) {
        const Size unit = block * w.block_units, units = std::min(w.block_units, w.units - unit);
        const Rows source = w.transposed ? submatrix(w.plain, unit) : submatrix(w.plain, 0, unit * item);
        if (turns) w.backend.kernels->transpose(source, w.k, units, copy);
        if (w.gates > 1) interleave_gates(w, unit, units, copy);
        char* packed = w.packed + block * w.block_bytes;
        if (w.backend.format->pack(copies ? copy : source, w.transposed || turns, w.k, columns_of(w, units), packed))
            return false;
    }
    return true;
}

Matrix plain_matrix(Backend backend, Rows b, int transposed, Size k, Size units, Size gates) {
    Matrix w{backend, k, units, gates, 0, 0, 0, nullptr, b, transposed};
    cut_into_blocks(w);
    return w;
}

int pack_matrices(Matrix* const* matrices, Size count, Team& team) {
    for (Size i = 0; i < count; ++i)
        if (!allocate(*matrices[i])) return MP_NO_MEMORY;
    // A thread packs the blocks that it would multiply.
    return try_tasks(team, team.size, [&](Size part, int) {
        for (Size i = 0; i < count; ++i)
            if (!pack_blocks(*matrices[i], Range(matrices[i]->blocks, part, team.size))) return false;
        return true;
    });
}

int pack_matrix(Matrix* matrix, const Threads* threads) {
    ScopedTeam team(threads, mp_threads_for(packing_work * values_in(*matrix)), false);
    const int status = pack_matrices(&matrix, 1, team);
    if (status) free_pack(matrix);
    return status;
}

void free_pack(Matrix* matrix) {
    mp_block_free(matrix->packed);
    matrix->packed = nullptr;
}

bool is_one_product(const Matrix& w, Size rows, Rows c, Product& product) {
    const Size columns = whole_lines(columns_of(w, w.units), itemsize_of(w));
    product = {w.packed, rows, w.k, columns, {}, c, nullptr, false, false};
    return w.packed && w.backend.format->sliceable && rows * columns * itemsize_of(w) <= finish_bytes;
}

void multiply_blocks(const Matrix& w, const Multiply& m, Range blocks) {
    const Format& format = *w.backend.format;
    const Size item = itemsize_of(w), block_bytes = m.rows * w.block_units * w.gates * item;
    // Blocks are taken in runs whose results stay in cache: one product, where the format allows, and one finish.
    const Size run = blocks.size() * block_bytes <= finish_bytes ? blocks.size()
                     : format.sliceable                          ? std::max<Size>(4, finish_bytes / block_bytes & -4)
                                                                 : divide_up(finish_bytes, block_bytes);
    const Size joined = format.sliceable || !w.packed ? run : 1;
    for (Size done = 0; done < blocks.size(); done += run) {
        const Size count = std::min(run, blocks.size() - done);
        const Size first = m.descending ? blocks.end - done - count : blocks.first + done;
        const Size end_unit = std::min((first + count) * w.block_units, w.units);
        for (Size i = 0; i < count; i += joined) {
            const Size block = m.descending && joined == 1 ? first + count - 1 - i : first + i;
            const Size unit = block * w.block_units, units = std::min(joined * w.block_units, end_unit - unit);
            const Size offset = unit * w.gates * item;
            Product p{nullptr, m.rows, w.k, columns_of(w, units), m.a, {m.c.data + offset, m.c.stride},
                      m.bias ? static_cast<const char*>(m.bias) + offset : nullptr, m.accumulate, m.descending};
            if (w.packed) {
                p.packed = w.packed + block * w.block_bytes;
                if (m.padded && format.sliceable) p.m = whole_lines(p.m, item);
                format.multiply(&p);
            } else {
                const Plain plain = plain_of(w, unit, units);
                w.backend.kernels->multiply_plain(&plain, &p);
            }
        }
        const Tile tile{0, m.rows, first * w.block_units, end_unit - first * w.block_units};
        if (m.finish) m.finish(m.context, &tile);
    }
}
