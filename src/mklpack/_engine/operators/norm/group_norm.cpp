// Group, instance and layer norm. A group's values lie together, and are cut into pieces that fit the nearest cache.
// Its size alone fixes them, so neither the batch nor the thread count changes a bit.
#include <cmath>

#include "_engine/kernels/pointwise/norm.h"
#include "_engine/rows.h"

namespace group_norm {
namespace {

constexpr Size piece_elements = 4096, task_elements = 32768;
constexpr double work_per_element = 12;  // in multiply-adds

// Those of two runs of values together, by Chan, Golub and LeVeque's formula.
Moments joined(Moments a, Moments b) {
    const double count = a.count + b.count, apart = b.mean - a.mean, share = b.count / count;
    return {count, a.mean + apart * share, a.squares + b.squares + apart * apart * a.count * share};
}

struct Groups {
    const NormDescription& norm;
    const void* x;
    void* y;
    Size per_sample, channels, elements, pieces;  // groups in each of `outer`, and what each of them has

    Size itemsize() const { return norm.backend.kernels->itemsize; }
    Size offset_of(Size group, Size piece) const { return (group * elements + piece * piece_elements) * itemsize(); }
    Size size_of(Size piece) const { return std::min(piece_elements, elements - piece * piece_elements); }

    Moments moments_of(Size group, Size piece) const {
        return norm.backend.kernels->norm->moments(bytes_on(x, offset_of(group, piece)), size_of(piece));
    }

    void normalize(Size group, Size piece, Moments moments) const {
        const Size at = offset_of(group, piece);
        const Size channel_bytes = per_sample == 1 ? 0 : group % per_sample * channels * itemsize();
        const GroupPiece work{bytes_on(x, at),
                              bytes_on(y, at),
                              piece * piece_elements,
                              size_of(piece),
                              norm.inner,
                              moments.mean,
                              1 / std::sqrt(moments.squares / moments.count + norm.eps),
                              bytes_on(norm.weight, channel_bytes),
                              bytes_on(norm.bias, channel_bytes)};
        norm.backend.kernels->norm->normalize_group(&work);
        if (norm.activation.kind != ACT_IDENTITY)
            norm.backend.kernels->activations->forward(&norm.activation, norm.backend.math, work.y, work.y, work.count);
    }
};

// A task takes whole groups through both steps.
void run_whole(const Groups& groups, Size count, Team& team) {
    const Size each = divide_up(task_elements, groups.elements);
    run_tasks(team, divide_up(count, each), [&](Size task, int) {
        for (Size group = task * each; group < std::min((task + 1) * each, count); ++group) {
            Moments moments = groups.moments_of(group, 0);
            for (Size piece = 1; piece < groups.pieces; ++piece)
                moments = joined(moments, groups.moments_of(group, piece));
            for (Size piece = groups.pieces; piece--;) groups.normalize(group, piece, moments);
        }
    });
}

// For a few long groups: the threads share the pieces, and meet between the steps.
bool run_shared(const Groups& groups, Size count, Team& team) {
    const Size pieces = count * groups.pieces, each = task_elements / piece_elements;
    const Block memory = new_block(pieces, sizeof(Moments));
    if (!memory) return false;
    Moments* all = reinterpret_cast<Moments*>(memory.get());
    const auto each_piece = [&](auto body) {
        run_tasks(team, divide_up(pieces, each), [&](Size task, int) {
            for (Size i = task * each; i < std::min((task + 1) * each, pieces); ++i)
                body(i / groups.pieces, i % groups.pieces);
        });
    };
    each_piece([&](Size group, Size piece) { all[group * groups.pieces + piece] = groups.moments_of(group, piece); });
    if (team.stopped) return true;
    for (Moments* first = all; first < all + pieces; first += groups.pieces)
        for (Size piece = 1; piece < groups.pieces; ++piece) *first = joined(*first, first[piece]);
    each_piece([&](Size group, Size piece) { groups.normalize(group, piece, all[group * groups.pieces]); });
    return true;
}

}  // namespace
}  // namespace group_norm

int mp_group_norm_forward(const NormDescription* norm, Size per_sample, const void* x, void* y,
                          const Threads* threads) {
    if (norm->outer == 0 || norm->channels == 0 || norm->inner == 0) return MP_OK;
    const Size channels = norm->channels / per_sample, elements = channels * norm->inner;
    const Size count = norm->outer * per_sample, pieces = divide_up(elements, group_norm::piece_elements);
    const group_norm::Groups groups{*norm, x, y, per_sample, channels, elements, pieces};
    const double work = group_norm::work_per_element * double(count) * double(elements);

    ScopedTeam team(threads, mp_threads_for(work), false, work);
    if (team.size == 1 || count >= 4 * team.size) group_norm::run_whole(groups, count, team);
    else if (!group_norm::run_shared(groups, count, team)) return MP_NO_MEMORY;
    return team.status();
}
