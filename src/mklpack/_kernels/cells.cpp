// The equations of the RNN, LSTM and GRU cells, and their gradients.
//
// The tape holds pre-activations (z), after clipping. Backward computes the gates from them again, which costs a
// few percent of a training step and works for any activation. Gate orders are PyTorch's: i f g o, and r z n.
#include "passes.h"

namespace MKLPACK_ISA {
namespace {

// ---- Shared by all cells ----

// The input side of a gate, with the biases.
template <class At>
auto input(const Step& s, At at, int gate) { return at.get(s.input, gate) + at.get(s.cell->bias, gate); }

// Clips a finished pre-activation and records it.
template <class At, class V>
V settle(const Step& s, At at, int gate, V z) {
    if (s.cell->clip > 0) z = clamp(z, -s.cell->clip, s.cell->clip);
    at.set_if_wanted(s.tape.z, z, gate);
    return z;
}

// The gradient of settle, recorded too.
template <class At, class V>
V settle_backward(const Step& s, At at, int gate, V z, V dz) {
    if (s.cell->clip > 0) dz = abs(z) >= Element<V>(s.cell->clip) ? V{} : dz;
    at.set(s.tape.dz, dz, gate);
    return dz;
}

template <class At, class V>
void emit(const Step& s, At at, V h) {
    if (s.tape.h.data) at.set(s.tape.h, at.get(s.relay));
    at.set(s.next, h);
    at.set(s.y, h);
}

// The gradient of what emit gave out. It clears dh, where the gradient of the previous output gathers.
template <class At>
auto collect(const Step& s, At at) {
    auto dh = at.get(s.dh);
    if (s.input.data) dh += at.get(s.input);
    at.set(s.dh, decltype(dh){});
    return dh;
}

// ---- RNN: h' = f(x + W h) ----

namespace rnn {
enum { Z, H, D };

template <class T>
void forward(const Step& s, const Cell& cell, const Piece<T>& p) {
    p.pass([&](auto at) { at[Z] = settle(s, at, 0, input(s, at, 0) + at.get(s.product)); });
    p.apply(cell.candidate, Z, H);
    p.pass([&](auto at) { emit(s, at, at[H]); });
}

template <class T>
void backward(const Step& s, const Cell& cell, const Piece<T>& p) {
    p.pass([&](auto at) { at[Z] = at.get(s.tape.z), at[D] = collect(s, at); });
    p.apply(cell.candidate, Z, H);
    p.chain(cell.candidate, Z, H, D);
    p.pass([&](auto at) { at.set(s.next, settle_backward(s, at, 0, at[Z], at[D])); });
}
}  // namespace rnn

// ---- LSTM: c' = f c + i g, h' = o tanh(c'). Peepholes let i and f see c, and o see c'. ----

namespace lstm {
enum { gate_i, gate_f, gate_g, gate_o };
enum { peep_i, peep_f, peep_o };
enum { ZI, ZF, ZO, ZG, I, F, O, G, C, SQUASHED, DI, DF, DO, DG, DC };

template <class At, class V>
V new_cell(At at, V c) { return fma(at[F], c, at[I] * at[G]); }

template <class T, bool projected>
void forward(const Step& s, const Cell& cell, const Piece<T>& p) {
    const auto sum = [&](auto at, int gate) { return input(s, at, gate) + at.get_interleaved(s.product, gate, 4); };
    const auto peeping = [&](auto at, int gate, int peep) {
        const auto z = sum(at, gate);
        return settle(s, at, gate, cell.peephole ? fma(at.get(cell.peephole, peep), at.get(s.c), z) : z);
    };
    p.pass([&](auto at) {
        at[ZI] = peeping(at, gate_i, peep_i);
        at[ZF] = peeping(at, gate_f, peep_f);
        at[ZG] = settle(s, at, gate_g, sum(at, gate_g));
    });
    p.apply(cell.gate, ZI, I, 2);
    p.apply(cell.candidate, ZG, G);
    p.pass([&](auto at) {
        const auto c = at.get(s.c);
        at.set_if_wanted(s.tape.memo, c);
        at[C] = new_cell(at, c);
        at.set(s.c, at[C]);
        at.set_if_wanted(s.cells, at[C]);
        at[ZO] = peeping(at, gate_o, peep_o);
    });
    p.apply(cell.gate, ZO, O);
    p.apply(cell.output, C, SQUASHED);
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

template <class T, bool projected>
void backward(const Step& s, const Cell& cell, const Piece<T>& p) {
    // Hands a gate's gradient to the previous step, and returns dc with the peephole's share added.
    const auto hand_back = [&](auto at, int gate, int peep, int z, int d, Vec<T> dc) {
        const auto dz = settle_backward(s, at, gate, at[z], at[d]);
        at.set(s.next, dz, gate);
        return cell.peephole ? fma(at.get(cell.peephole, peep), dz, dc) : dc;
    };
    p.pass([&](auto at) {
        at[ZI] = at.get(s.tape.z, gate_i), at[ZF] = at.get(s.tape.z, gate_f);
        at[ZG] = at.get(s.tape.z, gate_g), at[ZO] = at.get(s.tape.z, gate_o);
    });
    p.apply(cell.gate, ZI, I, 3);
    p.apply(cell.candidate, ZG, G);
    p.pass([&](auto at) { at[C] = new_cell(at, at.get(s.tape.memo)); });
    p.apply(cell.output, C, SQUASHED);
    p.pass([&](auto at) {
        const auto dh = projected ? at.get(s.product) : collect(s, at);
        at[DO] = dh * at[SQUASHED], at[DC] = dh * at[O];
    });
    p.chain(cell.gate, ZO, O, DO);
    p.chain(cell.output, C, SQUASHED, DC);
    p.pass([&](auto at) {
        const auto dc = hand_back(at, gate_o, peep_o, ZO, DO, at[DC] + at.get(s.c));
        at[DI] = dc * at[G], at[DF] = dc * at.get(s.tape.memo), at[DG] = dc * at[I], at[DC] = dc * at[F];
    });
    p.chain(cell.gate, ZI, I, DI, 2);
    p.chain(cell.candidate, ZG, G, DG);
    p.pass([&](auto at) {
        at.set(s.c, hand_back(at, gate_f, peep_f, ZF, DF, hand_back(at, gate_i, peep_i, ZI, DI, at[DC])));
        at.set(s.next, settle_backward(s, at, gate_g, at[ZG], at[DG]), gate_g);
    });
}

template <class T>
void project(const Step& s, const Cell&, const Piece<T>& p) {
    p.pass([&](auto at) { emit(s, at, at.get(s.product)); });
}

template <class T>
void project_backward(const Step& s, const Cell&, const Piece<T>& p) {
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
template <class T>
void reset_and_update(const Step& s, const Cell& cell, const Piece<T>& p, int gates) {
    p.pass([&](auto at) {
        at[ZR] = settle(s, at, gate_r, input(s, at, gate_r) + at.get_interleaved(s.product, gate_r, gates));
        at[ZU] = settle(s, at, gate_u, input(s, at, gate_u) + at.get_interleaved(s.product, gate_u, gates));
    });
    p.apply(cell.gate, ZR, R, 2);
}

template <class T>
void blend(const Step& s, const Cell& cell, const Piece<T>& p) {
    p.apply(cell.candidate, ZN, N);
    p.pass([&](auto at) { emit(s, at, fma(at[U], at.get(s.relay) - at[N], at[N])); });
}

// Leaves the gradient of the candidate's pre-activation, before settle_backward, in DN.
template <class T>
void blend_backward(const Step& s, const Cell& cell, const Piece<T>& p) {
    p.pass([&](auto at) { at[ZU] = at.get(s.tape.z, gate_u), at[ZN] = at.get(s.tape.z, gate_n); });
    p.apply(cell.gate, ZU, U);
    p.apply(cell.candidate, ZN, N);
    p.pass([&](auto at) {
        const auto dh = collect(s, at);
        at[DU] = dh * (at.get(s.tape.h) - at[N]), at[DN] = dh * (1 - at[U]);
        at.set(s.dh, dh * at[U]);
    });
    p.chain(cell.gate, ZU, U, DU);
    p.chain(cell.candidate, ZN, N, DN);
    p.pass([&](auto at) {
        at.set(s.next, settle_backward(s, at, gate_u, at[ZU], at[DU]), gate_u);
        at[DN] = settle_backward(s, at, gate_n, at[ZN], at[DN]);
    });
}

// The gradient of the reset gate. scaled(at) returns that of its value, and may read R.
template <class T, class Scaled>
void reset_backward(const Step& s, const Cell& cell, const Piece<T>& p, Scaled scaled) {
    p.pass([&](auto at) { at[ZR] = at.get(s.tape.z, gate_r); });
    p.apply(cell.gate, ZR, R);
    p.pass([&](auto at) { at[DR] = scaled(at); });
    p.chain(cell.gate, ZR, R, DR);
    p.pass([&](auto at) { at.set(s.next, settle_backward(s, at, gate_r, at[ZR], at[DR]), gate_r); });
}

template <class T>
void forward(const Step& s, const Cell& cell, const Piece<T>& p) {
    reset_and_update(s, cell, p, 3);
    p.pass([&](auto at) {
        const auto hidden = at.get_interleaved(s.product, gate_n, 3) + at.get(cell.candidate_bias);
        at.set_if_wanted(s.tape.memo, hidden);
        at[ZN] = settle(s, at, gate_n, fma(at[R], hidden, input(s, at, gate_n)));
    });
    blend(s, cell, p);
}

template <class T>
void backward(const Step& s, const Cell& cell, const Piece<T>& p) {
    blend_backward(s, cell, p);
    reset_backward(s, cell, p, [&](auto at) {
        at.set(s.next, at[DN] * at[R], gate_n);
        at.set(s.tape.dinner, at[DN] * at[R]);
        return at[DN] * at.get(s.tape.memo);
    });
}

template <class T>
void reset_first(const Step& s, const Cell& cell, const Piece<T>& p) {
    reset_and_update(s, cell, p, 2);
    p.pass([&](auto at) {
        const auto reset = at[R] * at.get(s.relay);
        at.set(s.inner, reset);
        at.set_if_wanted(s.tape.memo, reset);
        at.set(s.c, at[U]);
    });
}

template <class T>
void blend_second(const Step& s, const Cell& cell, const Piece<T>& p) {
    p.pass([&](auto at) {
        at[ZN] = settle(s, at, gate_n, input(s, at, gate_n) + at.get(s.product));
        at[U] = at.get(s.c);
    });
    blend(s, cell, p);
}

template <class T>
void blend_second_backward(const Step& s, const Cell& cell, const Piece<T>& p) {
    blend_backward(s, cell, p);
    p.pass([&](auto at) { at.set(s.inner, at[DN]); });
}

template <class T>
void reset_first_backward(const Step& s, const Cell& cell, const Piece<T>& p) {
    reset_backward(s, cell, p, [&](auto at) {
        at.set(s.dh, fma(at.get(s.product), at[R], at.get(s.dh)));
        return at.get(s.product) * at.get(s.tape.h);
    });
}
}  // namespace gru

}  // namespace

template <class T>
const CellKernels* cell_kernels() {
    static constexpr CellKernels cells[CELL_COUNT] = {
        {{over_pieces<T, rnn::forward<T>>, nullptr}, {over_pieces<T, rnn::backward<T>>, nullptr}},
        {{over_pieces<T, lstm::forward<T, false>>, nullptr}, {over_pieces<T, lstm::backward<T, false>>, nullptr}},
        {{over_pieces<T, lstm::forward<T, true>>, over_pieces<T, lstm::project<T>>},
         {over_pieces<T, lstm::project_backward<T>>, over_pieces<T, lstm::backward<T, true>>}},
        {{over_pieces<T, gru::forward<T>>, nullptr}, {over_pieces<T, gru::backward<T>>, nullptr}},
        {{over_pieces<T, gru::reset_first<T>>, over_pieces<T, gru::blend_second<T>>},
         {over_pieces<T, gru::blend_second_backward<T>>, over_pieces<T, gru::reset_first_backward<T>>}},
    };
    return cells;
}

template const CellKernels* cell_kernels<float>();
template const CellKernels* cell_kernels<double>();

}  // namespace MKLPACK_ISA
