"""`Mamba` and `Mamba2`, with the constructors, parameters and stepping calls of `mamba-ssm`'s modules."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._base import checks
from . import _operators
from ._arguments import floats, integers, writable
from ._operators import ScanOptions
from ._scans import bounds_of, limits, states_at_ends

States = tuple[Tensor, Tensor]  # the convolution's, and the scan's


def project_time_steps(dt_proj: Any, low_rank: Tensor) -> tuple[Tensor, Tensor | None]:
    """Mamba's step sizes, and the bias that is still to be added: half precision would round the sum."""
    if low_rank.dtype in (torch.float32, torch.float64) or type(dt_proj) is not nn.Linear:
        return dt_proj(low_rank), None
    return functional.linear(low_rank, dt_proj.weight), dt_proj.bias


def _sizes(**sizes: Any) -> list[int]:
    """Checks them, and returns them as Python's own integers."""
    return [checks.integer(name, size) for name, size in sizes.items()]


def _first_step_bias(count: int, least: float, most: float, floor: float, **factory: Any) -> Tensor:
    """Biases whose softplus is spread evenly in its logarithm."""
    if not 0 < least <= most:
        raise ValueError(f"dt_min must be positive, and no more than dt_max, got {least} and {most}")
    logarithms = math.log(least) + torch.rand(count, **factory) * (math.log(most) - math.log(least))
    dt = logarithms.exp().clamp(min=floor)
    return dt + (-torch.expm1(-dt)).log()


def _undecayed(values: Tensor) -> nn.Parameter:
    """A parameter with the mark by which Mamba's training scripts spare it from weight decay."""
    parameter = nn.Parameter(values)
    parameter._no_weight_decay = True  # type: ignore[attr-defined]
    return parameter


class _Mixer(nn.Module):
    """What the two share: states that are kept between calls."""

    d_model: int
    d_conv: int
    layer_idx: int | None
    conv1d: nn.Conv1d

    def _state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _mix(self, u: Tensor, states: States | None) -> Tensor:
        raise NotImplementedError

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> States:
        """Make the two states that `step` takes, as zeros.

        Parameters
        ----------
        batch_size : int
            The number of sequences.
        max_seqlen, **kwargs
            They are ignored: a state's size does not depend on the length.
        dtype : torch.dtype, optional
            None is that of the weights.

        Returns
        -------
        conv_state : Tensor
            (batch, the channels of `conv1d`, d_conv).
        ssm_state : Tensor
            (batch, d_inner, d_state) for `Mamba`, and (batch, nheads, headdim, d_state) for `Mamba2`.
        """
        weight = self.conv1d.weight
        return (
            weight.new_zeros(batch_size, self.conv1d.in_channels, self.d_conv, dtype=dtype),
            weight.new_zeros(batch_size, *self._state_shape(), dtype=dtype),
        )

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Go on from two states by one step or several, and update them in place.

        Step under `torch.no_grad()` unless you want gradients, or the states keep the graph of every step.

        Parameters
        ----------
        hidden_states : Tensor
            (batch, steps, d_model).
        conv_state, ssm_state : Tensor
            Such as `allocate_inference_cache` makes.

        Returns
        -------
        out : Tensor
            Shaped as `hidden_states`.
        conv_state : Tensor
            The one that was given.
        ssm_state : Tensor
            Likewise.
        """
        batch = self._check_input("hidden_states", hidden_states)[0]
        self._check_states((conv_state, ssm_state), batch)
        return self._mix(hidden_states, (conv_state, ssm_state)), conv_state, ssm_state

    def _check_input(self, name: str, u: Tensor) -> torch.Size:
        shape, dtype = floats(name, u, ("batch", "length", self.d_model)), self.conv1d.weight.dtype
        if u.dtype != dtype and not torch.is_autocast_enabled("cpu"):
            raise TypeError(f"{name} must be {dtype}, as the module is, got {u.dtype}")
        return shape

    def _check_states(self, states: States, batch: int) -> None:
        floats("conv_state", states[0], (batch, self.conv1d.in_channels, self.d_conv))
        floats("ssm_state", states[1], (batch, *self._state_shape()))
        writable("conv_state", states[0])
        writable("ssm_state", states[1])

    def _states_in(self, inference_params: Any, batch: int) -> States:
        """This layer's states, which are zeros at the start of a sequence."""
        if self.layer_idx is None:
            raise ValueError("inference_params needs a module that was given a layer_idx")
        kept = inference_params.key_value_memory_dict
        if self.layer_idx not in kept:
            kept[self.layer_idx] = self.allocate_inference_cache(batch, 0)
        states: States = kept[self.layer_idx]
        self._check_states(states, batch)
        if inference_params.seqlen_offset == 0:
            if any(state.requires_grad for state in states):  # they hold the graph of the last sequence
                states = kept[self.layer_idx] = states[0].detach(), states[1].detach()
            for state in states:
                state.zero_()
        return states

    def _convolve(self, x: Tensor, states: States | None, seq_idx: Tensor | None = None) -> Tensor:
        conv = self.conv1d
        if states is None:
            return _operators.causal_convolution((x, conv.weight, conv.bias, None), seq_idx, True)[0]
        return _operators.advance_convolution(x, conv.weight, conv.bias, states[0], True)


class Mamba(_Mixer):
    """Mamba's mixer, with the constructor and parameter names of `mamba_ssm.Mamba`.

    Parameters
    ----------
    d_model : int
        The width of the input and the output.
    d_state : int
        The states of each channel.
    d_conv : int
        The taps of the causal convolution.
    expand : float
        The channels for each input.
    dt_rank : int or str
        The width through which time steps are projected. `"auto"` is a sixteenth of `d_model`.
    dt_min, dt_max, dt_init_floor : float
        The range of the first time steps, and their floor.
    dt_init : str
        Whether the first weights of `dt_proj` are `"random"` or `"constant"`.
    dt_scale : float
        A factor on those.
    conv_bias, bias : bool
        Whether the convolution has a bias, and whether `in_proj` and `out_proj` do.
    use_fast_path : bool
        It is ignored, as it changes no result.
    layer_idx : int, optional
        This layer's key in `inference_params`.
    device, dtype : optional
        Those of the parameters, as in PyTorch.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        d_model, d_state, d_conv = _sizes(d_model=d_model, d_state=d_state, d_conv=d_conv)
        inner = int(expand * d_model)
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        rank, inner = _sizes(dt_rank=rank, **{"expand * d_model": inner})
        if dt_init not in ("random", "constant"):
            raise ValueError(f"dt_init must be 'random' or 'constant', got {dt_init!r}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.dt_rank, self.layer_idx = inner, rank, layer_idx
        self.use_fast_path, self.activation = use_fast_path, "silu"

        factory = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **factory)
        self.conv1d = nn.Conv1d(
            inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=conv_bias, **factory
        )
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, False, **factory)
        self.dt_proj = nn.Linear(rank, inner, **factory)
        bound = dt_scale / math.sqrt(rank)
        with torch.no_grad():
            if dt_init == "random":
                self.dt_proj.weight.uniform_(-bound, bound)
            else:
                self.dt_proj.weight.fill_(bound)
            self.dt_proj.bias.copy_(_first_step_bias(inner, dt_min, dt_max, dt_init_floor, **factory))
        self.dt_proj.bias._no_reinit = True  # type: ignore[attr-defined]  # read by Mamba's language models
        # These two are never narrower than float32.
        wide = {"device": device, "dtype": torch.promote_types(self.dt_proj.bias.dtype, torch.float32)}
        self.A_log = _undecayed(torch.arange(1, d_state + 1, **wide).log().repeat(inner, 1))
        self.D = _undecayed(torch.ones(inner, **wide))
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        """Mix some sequences along their steps.

        Parameters
        ----------
        hidden_states : Tensor
            (batch, length, d_model).
        inference_params : optional
            Any object with a dict `key_value_memory_dict`, in which the layer keeps its states, and a
            `seqlen_offset`. At 0 a sequence begins; otherwise it goes on from those states, by any length.

        Returns
        -------
        Tensor
            Shaped as `hidden_states`.
        """
        batch = self._check_input("hidden_states", hidden_states)[0]
        states = None if inference_params is None else self._states_in(inference_params, batch)
        return self._mix(hidden_states, states)

    def _state_shape(self) -> tuple[int, ...]:
        return self.d_inner, self.d_state

    def _mix(self, u: Tensor, states: States | None) -> Tensor:
        x, z = self.in_proj(u).chunk(2, 2)
        x = self._convolve(x, states)
        low_rank, B, C = self.x_proj(x).split_with_sizes([self.dt_rank, self.d_state, self.d_state], 2)
        dt, dt_bias = project_time_steps(self.dt_proj, low_rank)
        tensors = x, dt, self.A_log, B.unsqueeze(2), C.unsqueeze(2), self.D, z, dt_bias
        y = _operators.scan_from(tensors, None if states is None else states[1], _operators.MIXERS)
        return self.out_proj(y)  # type: ignore[no-any-return]


class GatedRMSNorm(nn.Module):
    """Mamba-2's norm: norm(x silu(z)), or else norm(x) silu(z), on each group of the last axis."""

    def __init__(
        self, size: int, eps: float, group_size: int, norm_before_gate: bool, **factory: Any
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(size, **factory))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return _operators.gated_norm((x, self.weight, z), self.group_size, self.eps, self.norm_before_gate)[0]


class Mamba2(_Mixer):
    """Mamba-2's mixer, with the constructor and parameter names of `mamba_ssm.Mamba2`.

    Parameters
    ----------
    d_model, d_state, d_conv, expand, dt_min, dt_max, dt_init_floor, bias, conv_bias, layer_idx, device, dtype
        As for `Mamba`.
    conv_init : float, optional
        If given, the convolution's first weights are uniform up to this size.
    headdim : int
        The channels of a head.
    d_ssm : int, optional
        The channels that are scanned; the others are a gated MLP. None is all of them.
    ngroups : int
        The groups of heads, each with a B and a C of its own.
    A_init_range : tuple of float
        The range of the first rates of decay.
    D_has_hdim : bool
        Whether each channel has a skip weight, or only each head.
    rmsnorm, norm_before_gate : bool
        Whether the scan's output is normalised, and whether before its gate.
    dt_limit : tuple of float
        The least and the greatest time step. Unlike the original, it applies them in single steps too.
    chunk_size, use_mem_eff_path, sequence_parallel
        They are ignored, as they change no result.
    process_group : None
        Any other is refused: a layer cannot be split between processes.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        d_model, d_state, d_conv = _sizes(d_model=d_model, d_state=d_state, d_conv=d_conv)
        headdim, ngroups = _sizes(headdim=headdim, ngroups=ngroups)
        inner = int(expand * d_model)
        scanned = inner if d_ssm is None else d_ssm
        inner, scanned = _sizes(**{"expand * d_model": inner}, d_ssm=scanned)
        if scanned > inner:
            raise ValueError(f"d_ssm must be at most expand * d_model = {inner}, got {scanned}")
        if scanned % (headdim * ngroups):
            raise ValueError(
                f"headdim * ngroups = {headdim * ngroups} must divide the {scanned} scanned channels"
            )
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"A_init_range must be positive, with the lesser first, got {A_init_range}")
        if process_group is not None:
            raise ValueError("process_group must be None: a layer cannot be split between processes")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.d_ssm, self.headdim, self.ngroups = inner, scanned, headdim, ngroups
        self.nheads, self.layer_idx, self.dt_limit = scanned // headdim, layer_idx, limits(dt_limit)
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.chunk_size, self.use_mem_eff_path, self.activation = chunk_size, use_mem_eff_path, "silu"

        factory = {"device": device, "dtype": dtype}
        both = 2 * ngroups * d_state  # B and C
        self.in_proj = nn.Linear(d_model, 2 * inner + both + self.nheads, bias, **factory)
        width = scanned + both
        self.conv1d = nn.Conv1d(
            width, width, d_conv, padding=d_conv - 1, groups=width, bias=conv_bias, **factory
        )
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.dt_bias = _undecayed(_first_step_bias(self.nheads, dt_min, dt_max, dt_init_floor, **factory))
        wide = {"device": device, "dtype": torch.promote_types(self.dt_bias.dtype, torch.float32)}
        rates = torch.empty(self.nheads, **wide).uniform_(*A_init_range)
        self.A_log = _undecayed(rates.log().to(self.dt_bias.dtype))
        self.D = _undecayed(torch.ones(scanned if D_has_hdim else self.nheads, **wide))
        if rmsnorm:
            self.norm = GatedRMSNorm(scanned, 1e-5, scanned // ngroups, norm_before_gate, **factory)
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """Mix some sequences along their steps.

        Parameters
        ----------
        u : Tensor
            (batch, length, d_model); or given `seqlen`, `(batch * seqlen, d_model)`.
        seqlen : int, optional
            The length, for such a flat `u`.
        seq_idx, cu_seqlens : Tensor, optional
            They describe packed sequences, as for `ssm.mamba_chunk_scan_combined`. With `cu_seqlens`, a
            prompt leaves each of them a row of the states.
        inference_params : optional
            As for `Mamba`.

        Returns
        -------
        Tensor
            Shaped as `u`.
        """
        if seqlen is not None:
            (seqlen,) = _sizes(seqlen=seqlen)
            if floats("u", u, ("batch * seqlen", self.d_model))[0] % seqlen:
                raise ValueError(f"seqlen must divide the {len(u)} rows of u, got {seqlen}")
            return self.forward(
                torch.unflatten(u, 0, (-1, seqlen)), None, seq_idx, cu_seqlens, inference_params
            ).flatten(0, 1)
        batch, length, _ = self._check_input("u", u)
        if inference_params is not None and inference_params.seqlen_offset > 0:
            return self._mix(u, self._states_in(inference_params, batch))
        seq_idx = integers("seq_idx", seq_idx, (batch, length))
        if inference_params is None:
            return self._mix(u, None, seq_idx)
        if cu_seqlens is None and seq_idx is None:
            return self._mix(u, self._states_in(inference_params, batch))
        bounds = [(0, length)] if cu_seqlens is None else bounds_of(cu_seqlens, batch, length)
        return self._mix(u, self._states_in(inference_params, batch * len(bounds)), seq_idx, bounds)

    def _state_shape(self) -> tuple[int, ...]:
        return self.nheads, self.headdim, self.d_state

    def _mix(
        self, u: Tensor, states: States | None, seq_idx: Tensor | None = None, bounds: Any = None
    ) -> Tensor:
        """With `bounds`, which are those of packed sequences, the states are only written."""
        scanned, side, unscanned = self.d_ssm, self.ngroups * self.d_state, self.d_inner - self.d_ssm
        sizes = [2 * unscanned, scanned, scanned + 2 * side, self.nheads]
        mlp, z, signal, dt = self.in_proj(u).split_with_sizes(sizes, 2)
        carried = None if bounds else states
        x, B, C = self._convolve(signal, carried, seq_idx).split_with_sizes([scanned, side, side], 2)
        by_group = *u.shape[:2], self.ngroups, self.d_state
        gate = None if self.rmsnorm else z
        tensors = x, dt, self.A_log, B.view(by_group), C.view(by_group), self.D, gate, self.dt_bias
        options = ScanOptions(True, True, *self.dt_limit)
        y = _operators.scan_from(tensors, None if carried is None else carried[1], options, seq_idx)
        if bounds and states:
            ends = [_operators.last_steps(signal[:, start:end], None, self.d_conv) for start, end in bounds]
            states[0].copy_(torch.cat(ends))
            states[1].copy_(states_at_ends((*tensors, None), seq_idx, options, bounds).view(states[1].shape))
        if self.rmsnorm:
            y = self.norm(y, z)
        if unscanned:
            y = torch.cat([functional.silu(mlp[..., :unscanned]) * mlp[..., unscanned:], y], 2)
        return self.out_proj(y)  # type: ignore[no-any-return]
