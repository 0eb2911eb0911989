#include "_engine/operators/recurrent/stack.h"
#include "_engine/system/system.h"

namespace streams {
namespace {

// Tells a process from its ancestors, without the system call that asking for its id is.
int generation = 1;
[[maybe_unused]] const int counts_forks = mp_at_fork(nullptr, nullptr, [] { ++generation; });

// States for `count` sequences, after some scratch. Its `memory` is empty if there is none.
struct Storage {
    Block memory;
    State state[2] = {};

    Storage(const Sizes& sizes, Size count, Size scratch_bytes = 0) {
        const Size h_bytes = sizes.outputs * sizes.itemsize, c_bytes = sizes.cells * sizes.itemsize;
        if (double(sizes.layers) * double(count) * double(h_bytes + c_bytes) > 0x1p56) return;
        if (!(memory = new_block(scratch_bytes + sizes.layers * count * (h_bytes + c_bytes)))) return;
        state[0] = {memory.get() + scratch_bytes, count * h_bytes, h_bytes};
        if (c_bytes) state[1] = {state[0].data + sizes.layers * state[0].sweep, count * c_bytes, c_bytes};
    }

    void give_to(RecurrentStream& stream, Size count) {
        mp_block_free(stream.memory);
        stream.count = count, stream.memory = memory.release();
        std::copy_n(state, 2, stream.state);
    }
};

// Some sequences of a state.
struct Selection {
    State state;
    const Size* rows;

    // NULL for zeros.
    char* at(Size layer, Size index) const {
        const Size row = rows ? rows[index] : index;
        return state.data && row >= 0 ? state.data + layer * state.sweep + row * state.sequence : nullptr;
    }
};

void copy_sequences(Selection from, Selection to, Size layers, Size count) {
    for (Size layer = 0; to.state.data && layer < layers; ++layer)
        for (Size i = 0; i < count; ++i) copy_row(to.at(layer, i), from.at(layer, i), to.state.sequence);
}

// A caller's array for `count` sequences of one of the stream's states.
Selection callers(const void* data, State ours, Size count) {
    char* values = ours.data ? static_cast<char*>(const_cast<void*>(data)) : nullptr;
    return {{values, count * ours.sequence, ours.sequence}, nullptr};
}

}  // namespace
}  // namespace streams

int mp_stream_open(RecurrentStream* stream, const RecurrentWeights* weights, Size count, int real_time) {
    *stream = {};
    stream->sizes = mp_stack_sizes(weights->stack);
    const Size scratch_bytes = real_time ? round_up(Size(mp_scratch_bytes(weights, count)), line_bytes) : 0;
    streams::Storage storage(stream->sizes, count, scratch_bytes);
    if (!storage.memory) return MP_NO_MEMORY;
    storage.give_to(*stream, count);
    if (real_time) stream->scratch = stream->memory;
    std::memset(stream->memory, 0, size_t(scratch_bytes));  // so that no call meets a fresh page
    mp_stream_write(stream, nullptr, count, nullptr, nullptr);
    return MP_OK;
}

void mp_stream_close(RecurrentStream* stream) {
    mp_block_free(stream->memory);
    *stream = {};
}

int mp_stream_enter(RecurrentStream* stream, int replaces_all) {
    const auto claim = [&](int& expected) {
        return __atomic_compare_exchange_n(&stream->user, &expected, streams::generation, false, __ATOMIC_ACQUIRE,
                                           __ATOMIC_RELAXED);
    };
    int user = 0;
    if (claim(user)) return MP_STREAM_ENTERED;
    if (user == streams::generation) return MP_STREAM_BUSY;
    if (!replaces_all) return MP_STREAM_TORN;
    if (!claim(user)) return MP_STREAM_BUSY;
    mp_stream_write(stream, nullptr, stream->count, nullptr, nullptr);  // should the caller fail to
    return MP_STREAM_ENTERED;
}

void mp_stream_leave(RecurrentStream* stream) { __atomic_store_n(&stream->user, 0, __ATOMIC_RELEASE); }

int mp_stream_run(RecurrentStream* stream, const RecurrentWeights* weights, RecurrentCall* call,
                  const Threads* threads) {
    for (int i = 0; i < 2; ++i) call->initial[i] = call->final[i] = stream->state[i];
    if (!threads->poll) return mp_recurrent_forward(weights, call, nullptr, stream->scratch, threads);

    const streams::Storage next(stream->sizes, stream->count);
    if (!next.memory) return MP_NO_MEMORY;
    std::copy_n(next.state, 2, call->final);
    if (const int status = mp_recurrent_forward(weights, call, nullptr, stream->scratch, threads)) return status;
    const Size* rows = call->batch.state_rows;
    for (int i = 0; i < 2; ++i)
        streams::copy_sequences({next.state[i], rows}, {stream->state[i], rows}, stream->sizes.layers,
                                call->batch.count);
    return MP_OK;
}

void mp_stream_read(const RecurrentStream* stream, const Size* rows, Size count, void* h, void* c) {
    for (int i = 0; i < 2; ++i) {
        const State ours = stream->state[i];
        streams::copy_sequences({ours, rows}, streams::callers(i ? c : h, ours, count), stream->sizes.layers, count);
    }
}

void mp_stream_write(RecurrentStream* stream, const Size* rows, Size count, const void* h, const void* c) {
    for (int i = 0; i < 2; ++i) {
        const State ours = stream->state[i];
        streams::copy_sequences(streams::callers(i ? c : h, ours, count), {ours, rows}, stream->sizes.layers, count);
    }
}

int mp_stream_select(RecurrentStream* stream, const Size* rows, Size count) {
    streams::Storage chosen(stream->sizes, count);
    if (!chosen.memory) return MP_NO_MEMORY;
    mp_stream_read(stream, rows, count, chosen.state[0].data, chosen.state[1].data);
    chosen.give_to(*stream, count);
    return MP_OK;
}
