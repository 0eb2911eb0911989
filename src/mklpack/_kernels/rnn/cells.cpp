// The equations of the RNN, LSTM and GRU cells, and their gradients.
//
// The tape holds pre-activations (z), after clipping. Backward computes the gates from them again, which costs a
// few percent of a training step and works for any activation. Gate orders are PyTorch's: i f g o, and r z n.
#include "_kernels/rnn/pieces.h"

namespace MKLPACK_ISA {
namespace {

// ---- Shared by all cells ----

// The input side of a gate, with the biases.
template <class At>
MKLPACK_INLINE auto input(const Step& s, At at, int gate) { return at.get(s.input, gate) + at.get(s.cell->bias, gate); }

// Clips a finished pre-activation and records it.
template <class At, class V>
MKLPACK_INLINE V settle(const Step& s, At at, int gate, V z) {
    if (s.cell->clip > 0) z = clamp(z, -s.cell->clip, s.cell->clip);
    at.set_if_wanted(s.tape.z, z, gate);
    return z;
}

// The gradient of settle, recorded too.
template <class At, class V>
MKLPACK_INLINE V settle_backward(const Step& s, At at, int gate, V z, V dz) {
    if (s.cell->clip > 0) dz = abs(z) >= Element<V>(s.cell->clip) ? V{} : dz;
    at.set(s.tape.dz, dz, gate);
    return dz;
}

template <class At, class V>
MKLPACK_INLINE void emit(const Step& s, At at, V h) {
    if (s.tape.h.data) at.set(s.tape.h, at.get(s.relay));
    at.set(s.next, h);
    at.set(s.y, h);
}

// The gradient of what emit gave out. It clears dh, where the gradient of the previous output gathers.
template <class At>
MKLPACK_INLINE auto collect(const Step& s, At at) {
    auto dh = at.get(s.dh);
    if (s.input.data) dh += at.get(s.input);
    at.set(s.dh, decltype(dh){});
    return dh;
}

// ---- RNN: h' = f(x + W h) ----

namespace rnn {
enum { Z, H, D };

template <class Piece>
MKLPACK_INLINE void forward(const Step& s, const Piece& p) {
    p.pass([&](auto at) { at[Z] = settle(s, at, 0, input(s, at, 0) + at.get(s.product)); });
    p.apply(s.cell->candidate, Z, H);
    p.pass([&](auto at) { emit(s, at, at[H]); });
}

template <class Piece>
MKLPACK_INLINE void backward(const Step& s, const Piece& p) {
    p.pass([&](auto at) { at[Z] = at.get(s.tape.z), at[D] = collect(s, at); });
    p.apply(s.cell->candidate, Z, H);
    p.chain(s.cell->candidate, Z, H, D);
    p.pass([&](auto at) { at.set(s.next, settle_backward(s, at, 0, at[Z], at[D])); });
}
}  // namespace rnn

// ---- LSTM: c' = f c + i g, h' = o tanh(c'). Peepholes let i and f see c, and o see c'. ----

namespace lstm {
enum { gate_i, gate_f, gate_g, gate_o };
enum { peep_i, peep_f, peep_o };
enum { ZI, ZF, ZO, ZG, I, F, O, G, C, SQUASHED, DI, DF, DO, DG, DC };

template <class At, class V>
MKLPACK_INLINE V new_cell(At at, V c) { return fma(at[F], c, at[I] * at[G]); }

template <bool projected, class Piece>
MKLPACK_INLINE void forward(const Step& s, const Piece& p) {
    const auto sum = [&](auto at, int gate) { return input(s, at, gate) + at.get_interleaved(s.product, gate, 4); };
    const auto peeping = [&](auto at, int gate, int peep) {
        const auto z = sum(at, gate);
        return settle(s, at, gate, s.cell->peephole ? fma(at.get(s.cell->peephole, peep), at.get(s.c), z) : z);
    };
    p.pass([&](auto at) {
        at[ZI] = peeping(at, gate_i, peep_i);
        at[ZF] = peeping(at, gate_f, peep_f);
        at[ZG] = settle(s, at, gate_g, sum(at, gate_g));
    });
    p.apply(s.cell->gate, ZI, I, 2);
    p.apply(s.cell->candidate, ZG, G);
    p.pass([&](auto at) {
        const auto c = at.get(s.c);
        at.set_if_wanted(s.tape.memo, c);
        at[C] = new_cell(at, c);
        at.set(s.c, at[C]);
        at.set_if_wanted(s.cells, at[C]);
        at[ZO] = peeping(at, gate_o, peep_o);
    });
    p.apply(s.cell->gate, ZO, O);
    p.apply(s.cell->output, C, SQUASHED);
    p.pass([&](auto at) {
        const auto h = at[O] * at[SQUASHED];
        if constexpr (projected) {
            at.set(s.inner, h);
            at.set_if_wanted(s.tape.inner, h);
        } else {
            emit(s, at, h);
        }
    });
}

template <bool projected, class Piece>
MKLPACK_INLINE void backward(const Step& s, const Piece& p) {
    // Hands a gate's gradient to the previous step, and returns dc with the peephole's share added.
    const auto hand_back = [&](auto at, int gate, int peep, int z, int d, auto dc) {
        const auto dz = settle_backward(s, at, gate, at[z], at[d]);
        at.set(s.next, dz, gate);
        return s.cell->peephole ? fma(at.get(s.cell->peephole, peep), dz, dc) : dc;
    };
    p.pass([&](auto at) {
        at[ZI] = at.get(s.tape.z, gate_i), at[ZF] = at.get(s.tape.z, gate_f);
        at[ZG] = at.get(s.tape.z, gate_g), at[ZO] = at.get(s.tape.z, gate_o);
    });
    p.apply(s.cell->gate, ZI, I, 3);
    p.apply(s.cell->candidate, ZG, G);
    p.pass([&](auto at) { at[C] = new_cell(at, at.get(s.tape.memo)); });
    p.apply(s.cell->output, C, SQUASHED);
    p.pass([&](auto at) {
        const auto dh = projected ? at.get(s.product) : collect(s, at);
        at[DO] = dh * at[SQUASHED], at[DC] = dh * at[O];
    });
    p.chain(s.cell->gate, ZO, O, DO);
    p.chain(s.cell->output, C, SQUASHED, DC);
    p.pass([&](auto at) {
        const auto dc = hand_back(at, gate_o, peep_o, ZO, DO, at[DC] + at.get(s.c));
        at[DI] = dc * at[G], at[DF] = dc * at.get(s.tape.memo), at[DG] = dc * at[I], at[DC] = dc * at[F];
    });
    p.chain(s.cell->gate, ZI, I, DI, 2);
    p.chain(s.cell->candidate, ZG, G, DG);
    p.pass([&](auto at) {
        at.set(s.c, hand_back(at, gate_f, peep_f, ZF, DF, hand_back(at, gate_i, peep_i, ZI, DI, at[DC])));
        at.set(s.next, settle_backward(s, at, gate_g, at[ZG], at[DG]), gate_g);
    });
}

template <class Piece>
MKLPACK_INLINE void project(const Step& s, const Piece& p) {
    p.pass([&](auto at) { emit(s, at, at.get(s.product)); });
}

template <class Piece>
MKLPACK_INLINE void project_backward(const Step& s, const Piece& p) {
    p.pass([&](auto at) {
        const auto dh = collect(s, at);
        at.set(s.inner, dh);
        at.set(s.tape.dinner, dh);
    });
}
}  // namespace lstm

// ---- GRU: h' = (1 - u) n + u h, where n = tanh(x + r (W h + b)), or tanh(x + W (r h)) if reset comes first.
// The update gate is u here, to keep z for pre-activations. ----

namespace gru {
enum { gate_r, gate_u, gate_n };
enum { ZR, ZU, ZN, R, U, N, DR, DU, DN };

// `gates` is how many the product holds.
template <class Piece>
MKLPACK_INLINE void reset_and_update(const Step& s, const Piece& p, int gates) {
    p.pass([&](auto at) {
        at[ZR] = settle(s, at, gate_r, input(s, at, gate_r) + at.get_interleaved(s.product, gate_r, gates));
        at[ZU] = settle(s, at, gate_u, input(s, at, gate_u) + at.get_interleaved(s.product, gate_u, gates));
    });
    p.apply(s.cell->gate, ZR, R, 2);
}

template <class Piece>
MKLPACK_INLINE void blend(const Step& s, const Piece& p) {
    p.apply(s.cell->candidate, ZN, N);
    p.pass([&](auto at) { emit(s, at, fma(at[U], at.get(s.relay) - at[N], at[N])); });
}

// Leaves the gradient of the candidate's pre-activation, before settle_backward, in DN.
template <class Piece>
MKLPACK_INLINE void blend_backward(const Step& s, const Piece& p) {
    p.pass([&](auto at) { at[ZU] = at.get(s.tape.z, gate_u), at[ZN] = at.get(s.tape.z, gate_n); });
    p.apply(s.cell->gate, ZU, U);
    p.apply(s.cell->candidate, ZN, N);
    p.pass([&](auto at) {
        const auto dh = collect(s, at);
        at[DU] = dh * (at.get(s.tape.h) - at[N]), at[DN] = dh * (1 - at[U]);
        at.set(s.dh, dh * at[U]);
    });
    p.chain(s.cell->gate, ZU, U, DU);
    p.chain(s.cell->candidate, ZN, N, DN);
    p.pass([&](auto at) {
        at.set(s.next, settle_backward(s, at, gate_u, at[ZU], at[DU]), gate_u);
        at[DN] = settle_backward(s, at, gate_n, at[ZN], at[DN]);
    });
}

// The gradient of the reset gate. scaled(at) returns that of its value, and may read R.
template <class Piece, class Scaled>
MKLPACK_INLINE void reset_backward(const Step& s, const Piece& p, Scaled scaled) {
    p.pass([&](auto at) { at[ZR] = at.get(s.tape.z, gate_r); });
    p.apply(s.cell->gate, ZR, R);
    p.pass([&](auto at) { at[DR] = scaled(at); });
    p.chain(s.cell->gate, ZR, R, DR);
    p.pass([&](auto at) { at.set(s.next, settle_backward(s, at, gate_r, at[ZR], at[DR]), gate_r); });
}

template <class Piece>
MKLPACK_INLINE void forward(const Step& s, const Piece& p) {
    reset_and_update(s, p, 3);
    p.pass([&](auto at) {
        const auto hidden = at.get_interleaved(s.product, gate_n, 3) + at.get(s.cell->candidate_bias);
        at.set_if_wanted(s.tape.memo, hidden);
        at[ZN] = settle(s, at, gate_n, fma(at[R], hidden, input(s, at, gate_n)));
    });
    blend(s, p);
}

template <class Piece>
MKLPACK_INLINE void backward(const Step& s, const Piece& p) {
    blend_backward(s, p);
    reset_backward(s, p, [&](auto at) {
        at.set(s.next, at[DN] * at[R], gate_n);
        at.set(s.tape.dinner, at[DN] * at[R]);
        return at[DN] * at.get(s.tape.memo);
    });
}

template <class Piece>
MKLPACK_INLINE void reset_first(const Step& s, const Piece& p) {
    reset_and_update(s, p, 2);
    p.pass([&](auto at) {
        const auto reset = at[R] * at.get(s.relay);
        at.set(s.inner, reset);
        at.set_if_wanted(s.tape.memo, reset);
        at.set(s.c, at[U]);
    });
}

template <class Piece>
MKLPACK_INLINE void blend_second(const Step& s, const Piece& p) {
    p.pass([&](auto at) {
        at[ZN] = settle(s, at, gate_n, input(s, at, gate_n) + at.get(s.product));
        at[U] = at.get(s.c);
    });
    blend(s, p);
}

template <class Piece>
MKLPACK_INLINE void blend_second_backward(const Step& s, const Piece& p) {
    blend_backward(s, p);
    p.pass([&](auto at) { at.set(s.inner, at[DN]); });
}

template <class Piece>
MKLPACK_INLINE void reset_first_backward(const Step& s, const Piece& p) {
    reset_backward(s, p, [&](auto at) {
        at.set(s.dh, fma(at.get(s.product), at[R], at.get(s.dh)));
        return at.get(s.product) * at.get(s.tape.h);
    });
}
}  // namespace gru

// Names a stage's equations, and the vectors that they work on at once when fused; 0 if they never are.
#define STAGE(Name, function, vectors)                                                    \
    struct Name {                                                                         \
        static constexpr int fused_vectors = vectors;                                     \
        template <class Piece>                                                            \
        static MKLPACK_INLINE void run(const Step& s, const Piece& p) { function(s, p); } \
    };

STAGE(Rnn, rnn::forward, 4)
STAGE(RnnBack, rnn::backward, 4)
STAGE(Lstm, lstm::forward<false>, 2)
STAGE(LstmBack, lstm::backward<false>, 2)
STAGE(Inner, lstm::forward<true>, 0)
STAGE(InnerBack, lstm::backward<true>, 0)
STAGE(Project, lstm::project, 0)
STAGE(ProjectBack, lstm::project_backward, 0)
STAGE(Gru, gru::forward, 4)
STAGE(GruBack, gru::backward, 2)
STAGE(Reset, gru::reset_first, 0)
STAGE(ResetBack, gru::reset_first_backward, 0)
STAGE(Blend, gru::blend_second, 0)
STAGE(BlendBack, gru::blend_second_backward, 0)

}  // namespace

template <class T>
const CellKernels* cell_kernels() {
    static constexpr CellKernels cells[CELL_COUNT] = {
        {{pointwise<T, Rnn>, nullptr}, {pointwise<T, RnnBack>, nullptr}},
        {{pointwise<T, Lstm>, nullptr}, {pointwise<T, LstmBack>, nullptr}},
        {{pointwise<T, Inner>, pointwise<T, Project>}, {pointwise<T, ProjectBack>, pointwise<T, InnerBack>}},
        {{pointwise<T, Gru>, nullptr}, {pointwise<T, GruBack>, nullptr}},
        {{pointwise<T, Reset>, pointwise<T, Blend>}, {pointwise<T, BlendBack>, pointwise<T, ResetBack>}},
    };
    return cells;
}

template const CellKernels* cell_kernels<float>();
template const CellKernels* cell_kernels<double>();

}  // namespace MKLPACK_ISA
