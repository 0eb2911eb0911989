#include "_engine/operators/convolution/products.h"

namespace convolution {
namespace {

// Up to so many rows are one block if the weights are live, so that each chunk is packed into cache, and used there.
constexpr Size most_live_rows = 320;
constexpr Size most_product_rows = 132;  // that pass over the weights together
constexpr Size least_shared_rows = 48;   // that a thread takes, where it could take columns instead

}  // namespace

Form::Form(const Geometry& geometry, const Backend& backend, const char* values)
    : backend(backend), g_(geometry), values_(values) {
    // Every form of a layer has the same chunks, so that one can mend what another wrote.
    const Size columns = backend.format->block_columns;
    chunk_units_ = g_.transposed ? std::max(slab_channels, columns / g_.stride & -slab_channels) : columns;
    chunks_ = divide_up(g_.group_units, chunk_units_);
}

void Form::lay_out_chunks(Size matrices) {
    if (!packs_) return;
    whole_chunk_ = plain_matrix(backend, {}, 0, k_, columns_for(units_in(0)), 1);
    last_chunk_ = plain_matrix(backend, {}, 0, k_, columns_for(units_in(chunks_ - 1)), 1);
    matrix_bytes_ = std::max(lay_out(whole_chunk_), lay_out(last_chunk_));
    chunk_bytes_ = matrices * matrix_bytes_;
}

Matrix Form::matrix_of(Size chunk, char* packed, Size index) const {
    Matrix matrix = chunk == chunks_ - 1 ? last_chunk_ : whole_chunk_;
    matrix.packed = packed + index * matrix_bytes_;
    return matrix;
}

int Form::pack(Team& team, Size most_bytes) {
    kept_chunks_ = std::min(g_.groups * chunks_, most_bytes / chunk_bytes_);
    packed_ = new_block(kept_chunks_, chunk_bytes_, backend.format->sparse);
    if (!packed_) return MP_NO_MEMORY;
    return try_tasks(team, g_.groups * chunks_, [&](Size index, int) {
        char* packed = kept_chunk(index / chunks_, index % chunks_);
        return !packed || pack_chunk(index / chunks_, index % chunks_, packed);
    });
}

// Those that are kept are spread evenly, so that threads which share the chunks have as much to do.
char* Form::kept_chunk(Size group, Size chunk) const {
    const Size index = group * chunks_ + chunk, all = g_.groups * chunks_;
    if (kept_chunks_ == all) return packed_.get() + index * chunk_bytes_;
    const Range places(kept_chunks_, index, all);
    return places.size() ? packed_.get() + places.first * chunk_bytes_ : nullptr;
}

// Returns its size. With NULL memory, that is all.
Size Form::lay_out_workspace(const Job& job, Size steps, Size pieces, char* memory, Workspace& space) const {
    const Size piece_rows = rows_for(job, steps), rows = piece_rows * pieces;
    Size used = 0;
    const auto take = [&](Size bytes) {
        char* start = memory ? memory + used : nullptr;
        used += round_up(bytes, line_bytes) + line_bytes;
        return start;
    };
    const auto matrices = [&](Size count, Size stride) {
        const Size bytes = stride_for(rows * stride);
        return Matrices{{take(count * bytes), stride}, bytes};
    };
    space.operands = matrices(points_, stride_for(parts_ * k_ * g_.item + line_bytes));
    space.narrowed = matrices(points_ * parts_, narrowed_stride(backend.format, k_));
    space.results = matrices(points_, stride_for(columns_for(units_in(0)) * g_.item));
    space.strips = take(strip_bytes_for(steps, piece_rows));
    space.marks = reinterpret_cast<bool*>(take(rows));
    return used;
}

bool Form::run_block(const Job& job, Pieces pieces, Range chunks, const Workspace& space) const {
    const Size piece_rows = rows_for(job, pieces.first.steps), rows = pieces.count * piece_rows;
    const Size group = pieces.first.group;
    const auto piece = [&](Size i) {
        return Piece{pieces.first.sequence + i, group, pieces.first.first, pieces.first.steps, i * piece_rows};
    };
    const bool packs_some = packs_ && kept_chunks_ < g_.groups * chunks_;
    const Block own_pack = packs_some ? new_block(chunk_bytes_, 1, backend.format->sparse) : nullptr;
    if (packs_some && !own_pack) return false;

    for (Size i = 0; i < pieces.count; ++i) gather(job, piece(i), space);
    for (Size i = 0; narrow_ && i < points_ * parts_; ++i) {
        const Rows part = submatrix(space.operands.at(i / parts_), 0, i % parts_ * k_ * g_.item);
        narrow_(part, rows, k_, space.narrowed.at(i));
    }
    const Matrices& operands = narrow_ ? space.narrowed : space.operands;

    const Size results = rows - later_rows_, height = even_share(results, most_product_rows);
    for (Size chunk = chunks.first; chunk < chunks.end; ++chunk) {
        char* packed = kept_chunk(group, chunk);
        if (packs_ && !packed && !pack_chunk(group, chunk, packed = own_pack.get())) return false;
        for (Size row = 0; row < results; row += height) {
            const Size some = std::min(height, results - row);
            multiply(group, chunk, packed, some, operands.from(row), space.results.from(row));
        }
        for (Size i = 0; i < pieces.count; ++i) scatter(job, piece(i), chunk, space);
    }
    for (Size i = 0; i < pieces.count; ++i)
        if (!mend(job, piece(i), chunks, space)) return false;
    return true;
}

bool Form::run_piece(const Job& job, const Piece& piece, Range chunks) const {
    Workspace space;
    const Block scratch = new_block(lay_out_workspace(job, piece.steps, 1, nullptr, space));
    if (!scratch) return false;
    lay_out_workspace(job, piece.steps, 1, scratch.get(), space);
    return run_block(job, {piece, 1}, chunks, space);
}

bool Form::packs_as_it_goes(const Job& job, Size threads) const {
    const Size rows = job.call.count * rows_for(job, job.steps);
    return rows <= (chunks_ > 1 ? most_live_rows : best_rows_) && g_.groups * chunks_ >= threads;
}

int Form::run_live(const Job& job, Team& team) {
    const int status = packs_ && !packs_as_it_goes(job, team.size) ? pack(team) : MP_OK;
    return status ? status : run(job, team);
}

int Form::run(const Job& job, Team& team) const {
    const Size count = job.call.count, all_rows = count * rows_for(job, job.steps);
    const bool one_block = packs_ && !packed_;

    // Threads share the blocks if there are rows enough, and otherwise the chunks, each gathering for itself.
    const Size sharing = divide_up(team.size, g_.groups);
    const bool by_chunks = chunks_ >= sharing && (one_block || all_rows < least_shared_rows * sharing);
    const Size parts = by_chunks ? sharing : 1;
    const Size least_blocks = one_block ? 1 : divide_up(all_rows, best_rows_);
    const Size wanted = by_chunks ? least_blocks : round_up(least_blocks, sharing);

    // A block is several whole sequences, or a part of one.
    const Size sequences = divide_up(count, wanted), granules = divide_up(job.steps, granule_steps_);
    const Size block_steps = divide_up(granules, divide_up(wanted, count)) * granule_steps_;
    const Size cuts = divide_up(job.steps, block_steps), blocks = divide_up(count, sequences) * cuts;

    Workspace unplaced;
    const Size most_steps = std::min(block_steps, job.steps);
    const Size thread_bytes = lay_out_workspace(job, most_steps, sequences, nullptr, unplaced);
    const Block scratch = new_block(team.size, thread_bytes);
    if (!scratch) return MP_NO_MEMORY;
    return try_tasks(team, g_.groups * blocks * parts, [&](Size index, int thread) {
        Workspace space;
        lay_out_workspace(job, most_steps, sequences, scratch.get() + thread * thread_bytes, space);
        const Size block = index / parts % blocks;
        const Size sequence = block / cuts * sequences, first = block % cuts * block_steps;
        const Piece piece{sequence, index / parts / blocks, first, std::min(block_steps, job.steps - first), 0};
        const Range chunks(chunks_, index % parts, parts);
        return run_block(job, {piece, std::min(sequences, count - sequence)}, chunks, space);
    });
}

}  // namespace convolution
