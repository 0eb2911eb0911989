"""Every option of a recurrent layer, as a float64 loop whose gradients come from PyTorch's autograd."""

import torch
from reference import suffixes
from torch.nn import functional

ACTIVATIONS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "silu": functional.silu, "elu": functional.elu}
DEFAULTS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh")}


def normalised(w, name, x):
    gain = w.get(f"gain_{name}")
    return (
        x
        if gain is None
        else functional.layer_norm(x, gain.shape, gain, w.get("bias_cell") if name == "cell" else None)
    )


def step(kind, options, w, x, h, c, mask):
    """The next h and c of all sequences."""
    names = options.get("activations") or DEFAULTS.get(kind) or [options.get("nonlinearity", "tanh")]
    limit = options.get("clip") or torch.inf

    def activate(role, z):
        return ACTIVATIONS[names[role]](z.clamp(-limit, limit))

    def from_state(h):
        return normalised(w, "hh", (h * mask) @ w["weight_hh"].T) + w.get("bias_hh", 0)

    a = (normalised(w, "ih", x @ w["weight_ih"].T) if "weight_ih" in w else x) + w.get("bias_ih", 0)
    if kind == "RNN":
        return activate(0, a + from_state(h)), c
    if kind == "GRU":
        (a_r, a_z, a_n), (u_r, u_z, u_n) = a.chunk(3, 1), from_state(h).chunk(3, 1)
        r, z = activate(0, a_r + u_r), activate(0, a_z + u_z)
        u_n = r * u_n if options.get("reset_after", True) else from_state(r * h).chunk(3, 1)[2]
        return (1 - z) * activate(1, a_n + u_n) + z * h, c
    (i, f, g, o), peep = (a + from_state(h)).chunk(4, 1), w.get("weight_peephole", (0, 0, 0))
    c = activate(0, f + peep[1] * c) * c + activate(0, i + peep[0] * c) * activate(1, g)
    h = activate(0, o + peep[2] * c) * ACTIVATIONS[names[2]](normalised(w, "cell", c))
    return h @ w["weight_hr"].T if "weight_hr" in w else h, c


def answers(problem, resets=None, recurrent_masks=None, dropout_mask=None):
    """The outputs and the gradients, named as `Problem.train` names them.

    `resets` is (T, N), `recurrent_masks` is shaped as h, and `dropout_mask` as y.
    """
    options, live = problem.options, torch.tensor(problem.live)[..., None]
    leaves = {name: torch.tensor(a, requires_grad=True) for name, a in problem.arrays.items()}
    below, finals = leaves["x"], []
    for layer in range(options.get("num_layers", 1)):
        if layer and dropout_mask is not None:
            below = below * torch.tensor(dropout_mask)
        halves = []
        for suffix in suffixes(options):
            tail, k = f"_l{layer}{suffix}", len(finals)
            w = {name.removesuffix(tail): a for name, a in leaves.items() if name.endswith(tail)}
            mask = 1 if recurrent_masks is None else torch.tensor(recurrent_masks[k])
            state, outputs = [leaves["h"][k], leaves.get("c", leaves["h"])[k]], [None] * len(below)
            for t in range(len(below))[:: -1 if suffix or options.get("reverse") else 1]:
                start = (
                    state if resets is None else [part * torch.tensor(~resets[t, :, None]) for part in state]
                )
                new = step(problem.kind, options, w, below[t], *start, mask)
                state = [torch.where(live[t], *pair) for pair in zip(new, state, strict=True)]
                outputs[t] = state[0] * live[t]
            halves.append(torch.stack(outputs))
            finals.append(state)
        below = torch.cat(halves, 2)
    results = dict(zip("yhc", [below, *map(torch.stack, zip(*finals, strict=True))], strict=True))
    sum((results[name] * torch.tensor(d)).sum() for name, d in problem.cotangents.items()).backward()
    outputs = {name: results[name].detach().numpy() for name in problem.cotangents}
    return outputs, {name: leaf.grad.numpy() for name, leaf in leaves.items()}
