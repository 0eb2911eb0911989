// What the forms that make a convolution into matrix products share: their packed weights, and the walk over a call.
//
// A task takes a block of steps through three stages while they are in cache. It gathers frames of x into the rows of
// operands, multiplies those by one chunk of the units after another, and scatters each chunk's results into y.
#pragma once

#include "_engine/operators/convolution/job.h"
#include "_engine/weights/matrix.h"

namespace convolution {

// Some steps of one group of one sequence, and where its rows begin in a block's operands and results.
struct Piece {
    Size sequence, group, first, steps, row;
};

// A matrix for each of a form's points; or if narrowed, for each part of each.
struct Matrices {
    Rows first;
    Size bytes;  // from one to the next

    Rows at(Size point, Size row = 0) const { return submatrix(first, row, point * bytes); }
    Matrices from(Size row) const { return {at(0, row), bytes}; }
};

// One thread's scratch.
struct Workspace {
    Matrices operands, narrowed, results;
    char* strips;
    bool* marks;  // one for each row, which the form may use as it likes
};

class Form {
public:
    // Packs and keeps as many chunks as fit these bytes. Any other is packed whenever a block needs it.
    int pack(Team& team, Size most_bytes = PTRDIFF_MAX);
    // NULL unless it is kept.
    char* kept_chunk(Size group, Size chunk) const;
    int run(const Job& job, Team& team) const;
    // For a form that serves one call: it first packs all the weights, if each will be needed more than once.
    int run_live(const Job& job, Team& team);
    // Runs one piece on this thread, for some of the chunks. False if memory ran out.
    bool run_piece(const Job& job, const Piece& piece, Range chunks) const;

    const Backend backend;

protected:
    Form(const Geometry& geometry, const Backend& backend, const char* values);
    ~Form() = default;

    // The constructor of a form calls this once it has set the sizes below.
    void lay_out_chunks(Size matrices);
    Size units_in(Size chunk) const { return std::min(chunk_units_, g_.group_units - chunk * chunk_units_); }
    // One of a chunk's matrices, whose packs begin at `packed`.
    Matrix matrix_of(Size chunk, char* packed, Size index = 0) const;

    virtual Size columns_for(Size units) const = 0;
    virtual Size rows_for(const Job& job, Size steps) const = 0;
    virtual Size strip_bytes_for(Size steps, Size rows) const = 0;
    virtual bool pack_chunk(Size group, Size chunk, char* packed) const = 0;
    virtual void gather(const Job& job, const Piece& piece, const Workspace& space) const = 0;
    // `operands` have been narrowed. Without `packed`, the weights are read where they are.
    virtual void multiply(Size group, Size chunk, char* packed, Size rows, Matrices operands,
                          Matrices results) const = 0;
    virtual void scatter(const Job& job, const Piece& piece, Size chunk, const Workspace& space) const = 0;
    // A last word on a piece whose outputs have been written.
    virtual bool mend(const Job&, const Piece&, Range, const Workspace&) const { return true; }

    const Geometry g_;
    const char* const values_;
    Size points_ = 1;
    Size parts_ = 1, k_ = 0;                     // a row of operands has parts of k values, each narrowed by itself
    Size granule_steps_ = 1, granule_rows_ = 1;  // a piece begins at a multiple of these steps, which take these rows
    Size later_rows_ = 0;                        // that a piece has only as operands, after those that have results
    Size best_rows_ = 96;                        // in a block
    bool packs_ = true;                          // or else multiplies straight from live weights
    decltype(Format::narrow) narrow_ = backend.format->narrow;
    Size chunk_units_, chunks_;

private:
    // Pieces of several sequences that are alike in all else.
    struct Pieces {
        Piece first;
        Size count;
    };

    bool packs_as_it_goes(const Job& job, Size threads) const;
    Size lay_out_workspace(const Job& job, Size steps, Size pieces, char* memory, Workspace& space) const;
    bool run_block(const Job& job, Pieces pieces, Range chunks, const Workspace& space) const;

    Matrix whole_chunk_{}, last_chunk_{};  // without their packs
    Size matrix_bytes_ = 0, chunk_bytes_ = 0;
    Size kept_chunks_ = 0;  // of all the groups together
    Block packed_;
};

}  // namespace convolution
