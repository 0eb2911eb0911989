#include "_engine/operators/recurrent/tape.h"

namespace {

// With its arrays in `memory`. The batch is empty if there is none.
Batch copy_of(Batch batch, Block& memory) {
    if (!(memory = new_block(3 * batch.count + (batch.step_starts ? batch.steps : 0), sizeof(Size)))) return {};
    Size* next = reinterpret_cast<Size*>(memory.get());
    for (const Size** array : {&batch.lengths, &batch.sequence_starts, &batch.state_rows, &batch.step_starts}) {
        if (!*array) continue;
        const Size* copy = next;
        next = std::copy_n(*array, array == &batch.step_starts ? batch.steps : batch.count, next);
        *array = copy;
    }
    return batch;
}

}  // namespace

Matrices::Matrices(Size count) : list_(new_block(count, sizeof(Rows))), count_(list_ ? count : 0) {
    failed = !list_;
    std::fill_n(reinterpret_cast<Rows*>(list_.get()), count_, Rows{});
}

Matrices::~Matrices() {
    for (Size i = 0; i < count_; ++i) mp_block_free((*this)[i].data);
}

void Matrices::allocate(Size index, Size rows, Size row_bytes) {
    if (failed || !row_bytes) return;
    const Size stride = stride_for(row_bytes);
    char* data = new_block(rows, stride).release();
    reinterpret_cast<Rows*>(list_.get())[index] = {data, stride};
    failed = !data;
}

RecurrentTape::RecurrentTape(const RecurrentStack& stack, const RecurrentCall& call)
    : schedule(copy_of(call.batch, batch_arrays)), dropout{call.dropout, call.recurrent_dropout, call.seed},
      kept(stack.sweeps() * TAPE_KEPT) {
    const Size rows = schedule.workload.rows;
    for (Size sweep = 0; sweep < stack.sweeps(); ++sweep) {
        for (int which = 0; which < TAPE_KEPT; ++which) {
            if ((which == TAPE_X && sweep % stack.directions) || (which == TAPE_OPERAND && !(dropout.recurrent > 0)))
                continue;
            kept.allocate(sweep * TAPE_KEPT + which, rows,
                          stack.cell(sweep / stack.directions).widths[which] * stack.itemsize);
        }
    }
    if (call.resets.data) resets = new_block(rows);
    failed = !batch_arrays || schedule.failed || kept.failed || (call.resets.data && !resets);
}

void mp_tape_free(RecurrentTape* tape) { delete tape; }
