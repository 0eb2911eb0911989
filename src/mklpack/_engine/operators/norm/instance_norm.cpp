// Instance norm. Each channel of each sample is a signal, which is cut into pieces that fit the nearest cache. Its
// length alone fixes them, so neither the batch nor the thread count changes a bit.
#include <cmath>

#include "_engine/kernels/norm/table.h"
#include "_engine/rows.h"

namespace instance_norm {
namespace {

constexpr Size piece_elements = 4096, task_elements = 32768;
constexpr double work_per_element = 12;  // in multiply-adds

// Those of two runs of values together, by Chan, Golub and LeVeque's formula.
Moments joined(Moments a, Moments b) {
    const double count = a.count + b.count, apart = b.mean - a.mean, share = b.count / count;
    return {count, a.mean + apart * share, a.squares + b.squares + apart * apart * a.count * share};
}

struct Signals {
    const NormDescription& norm;
    const void* x;
    void* y;
    const Kernels& kernels = *norm.backend.kernels;
    const Size count = norm.outer * norm.channels, pieces = divide_up(norm.inner, piece_elements);

    Size offset_of(Size signal, Size piece) const {
        return (signal * norm.inner + piece * piece_elements) * kernels.itemsize;
    }
    Size size_of(Size piece) const { return std::min(piece_elements, norm.inner - piece * piece_elements); }

    Moments moments_of(Size signal, Size piece) const {
        return kernels.norm->moments(bytes_on(x, offset_of(signal, piece)), size_of(piece));
    }

    void normalize(Size signal, Size piece, Moments moments) const {
        const Size at = offset_of(signal, piece);
        const NormTile tile{1, 1, size_of(piece), norm.inner * kernels.itemsize, bytes_on(x, at), nullptr,
                            bytes_on(y, at), nullptr};
        if (kernels.itemsize == 4) scale<float>(tile, signal % norm.channels, moments);
        else scale<double>(tile, signal % norm.channels, moments);
        if (norm.activation.kind != ACT_IDENTITY)
            kernels.activations->forward(&norm.activation, norm.backend.math, tile.out, tile.out, tile.run);
    }

    template <class T>
    void scale(const NormTile& tile, Size channel, Moments moments) const {
        const double weight = norm.weight ? static_cast<const T*>(norm.weight)[channel] : 1;
        const double bias = norm.bias ? static_cast<const T*>(norm.bias)[channel] : 0;
        const double factor = weight / std::sqrt(moments.squares / moments.count + norm.eps);
        T coefficients[NORM_COEFFICIENTS];
        coefficients[NORM_CENTRE] = T(moments.mean);
        coefficients[NORM_SCALE] = T(factor);
        coefficients[NORM_OFFSET] = T(bias + (T(moments.mean) - moments.mean) * factor);
        kernels.norm->affine(&tile, {reinterpret_cast<char*>(coefficients), sizeof(T)});
    }
};

// A task takes whole signals through both steps.
void run_whole(const Signals& signals, Team& team) {
    const Size each = divide_up(task_elements, signals.norm.inner);
    run_tasks(team, divide_up(signals.count, each), [&](Size task, int) {
        for (Size signal = task * each; signal < std::min((task + 1) * each, signals.count); ++signal) {
            Moments moments = signals.moments_of(signal, 0);
            for (Size piece = 1; piece < signals.pieces; ++piece)
                moments = joined(moments, signals.moments_of(signal, piece));
            for (Size piece = signals.pieces; piece--;) signals.normalize(signal, piece, moments);
        }
    });
}

// For a few long signals: the threads share the pieces, and meet between the steps. False if there is no memory.
bool run_shared(const Signals& signals, Team& team) {
    const Size pieces = signals.pieces, total = signals.count * pieces, each = task_elements / piece_elements;
    const Block memory = new_block(total, sizeof(Moments));
    if (!memory) return false;
    Moments* all = reinterpret_cast<Moments*>(memory.get());
    const auto each_piece = [&](auto body) {
        run_tasks(team, divide_up(total, each), [&](Size task, int) {
            for (Size i = task * each; i < std::min((task + 1) * each, total); ++i) body(i / pieces, i % pieces);
        });
    };
    each_piece([&](Size signal, Size piece) { all[signal * pieces + piece] = signals.moments_of(signal, piece); });
    if (team.stopped) return true;
    for (Moments* first = all; first < all + total; first += pieces)
        for (Size piece = 1; piece < pieces; ++piece) *first = joined(*first, first[piece]);
    each_piece([&](Size signal, Size piece) { signals.normalize(signal, piece, all[signal * pieces]); });
    return true;
}

}  // namespace
}  // namespace instance_norm

int mp_instance_norm_forward(const NormDescription* norm, const void* x, void* y, const Threads* threads) {
    const instance_norm::Signals signals{*norm, x, y};
    if (signals.count == 0 || signals.pieces == 0) return MP_OK;
    const double work = instance_norm::work_per_element * double(signals.count) * double(norm->inner);
    ScopedTeam team(threads, work);
    if (team.size == 1 || signals.count >= 4 * team.size) instance_norm::run_whole(signals, team);
    else if (!instance_norm::run_shared(signals, team)) return MP_NO_MEMORY;
    return status_of(team);
}
