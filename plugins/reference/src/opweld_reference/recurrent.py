"""RNN, GRU and LSTM in full: onnx.reference ignores their lengths, clipping and activations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

Activation = Callable[[Any], Any]

# Each function, with its default alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "elu": (lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x)), (1,)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: np.where(x >= 0, x, alpha * x), (0.01,)),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1, 1)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1,)),
}


def _make_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    overrides = iter(alphas), iter(betas)
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(values, default) for values, default in zip(overrides, defaults, strict=False)]
        yield lambda x, function=function, parameters=parameters: function(x, *parameters)  # type: ignore[misc]


class _Recurrent(OpRun):
    op_domain = ""
    default_activations: tuple[str, ...]
    state_count = 1

    def _run_cell(self, x: Any, state: list[Any], weights: list[Any], functions: list[Activation]) -> list[Any]:
        """`x` is the input projection of all gates; `weights` are R, its bias, and the peepholes."""
        raise NotImplementedError

    def _run(self, x: Any, w: Any, r: Any, *optional: Any, **attrs: Any) -> tuple[Any, ...]:
        bias, lengths, *initial, peepholes = [*optional, *[None] * 5][: 3 + self.state_count]
        if attrs["layout"]:
            x, *initial = (None if item is None else item.swapaxes(0, 1) for item in (x, *initial))
        reverse_flags = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[attrs["direction"]]
        (steps, batch, _), count, hidden_size = x.shape, len(self.default_activations), r.shape[2]
        lengths = np.full(batch, steps) if lengths is None else lengths.reshape(batch)
        if len(w) != len(reverse_flags):
            raise ValueError(f"W must have {len(reverse_flags)} direction(s) for {attrs['direction']!r}; got {len(w)}")
        if not ((lengths >= 0) & (lengths <= steps)).all():
            raise ValueError(f"sequence_lens must be in [0, {steps}]; got {lengths.tolist()}")
        names = attrs["activations"] or self.default_activations * 2
        functions = list(_make_activations(names, attrs["activation_alpha"] or (), attrs["activation_beta"] or ()))
        bias = np.zeros((len(w), 2 * w.shape[1])) if bias is None else bias
        y = np.zeros((steps, len(w), batch, hidden_size))
        final = np.zeros((self.state_count, len(w), batch, hidden_size))
        for direction, reverse in enumerate(reverse_flags):
            input_bias, state_bias = np.split(bias[direction], 2)
            gates = x.astype(float) @ w[direction].T.astype(float) + input_bias
            weights = [
                r[direction].astype(float),
                state_bias,
                np.zeros(3 * hidden_size) if peepholes is None else peepholes[direction],
            ]
            state = [
                np.zeros((batch, hidden_size)) if item is None else item[direction].astype(float) for item in initial
            ]
            for step in range(steps)[:: -1 if reverse else 1]:
                is_active = (step < lengths)[:, None]
                new_state = self._run_cell(
                    gates[step], state, weights, functions[direction * count : (direction + 1) * count]
                )
                state = [np.where(is_active, after, before) for after, before in zip(new_state, state, strict=True)]
                y[step, direction] = np.where(is_active, state[0], 0)
            final[:, direction] = np.where(lengths[:, None] > 0, state, 0)
        results = (y.transpose(2, 0, 1, 3), *final.swapaxes(1, 2)) if attrs["layout"] else (y, *final)
        return tuple(result.astype(x.dtype) for result in results[: len(self.output)])

    def _apply_clip(self, x: Any) -> Any:
        limit = vars(self)["clip"]
        return x if limit is None else np.clip(x, -limit, limit)


class RNN(_Recurrent):
    default_activations = ("Tanh",)

    def _run_cell(self, x: Any, state: list[Any], weights: list[Any], functions: list[Activation]) -> list[Any]:
        r, bias, _ = weights
        return [functions[0](self._apply_clip(x + state[0] @ r.T + bias))]


class GRU(_Recurrent):
    default_activations = ("Sigmoid", "Tanh")

    def _run_cell(self, x: Any, state: list[Any], weights: list[Any], functions: list[Activation]) -> list[Any]:
        (h,), (f, g), r, bias = state, functions, np.split(weights[0], 3), np.split(weights[1], 3)
        x = np.split(x, 3, axis=1)
        update, reset = (f(self._apply_clip(x[gate] + h @ r[gate].T + bias[gate])) for gate in (0, 1))
        recurrent_term = (
            reset * (h @ r[2].T + bias[2]) if vars(self)["linear_before_reset"] else (reset * h) @ r[2].T + bias[2]
        )
        return [(1 - update) * g(self._apply_clip(x[2] + recurrent_term)) + update * h]


class LSTM(_Recurrent):
    default_activations = ("Sigmoid", "Tanh", "Tanh")
    state_count = 2

    def _run_cell(self, x: Any, state: list[Any], weights: list[Any], functions: list[Activation]) -> list[Any]:
        (hidden, cell), (f, g, h), (r, bias, peepholes) = state, functions, weights
        input_gate, output, forget, candidate = np.split(x + hidden @ r.T + bias, 4, axis=1)
        peep_input, peep_output, peep_forget = np.split(peepholes, 3)
        input_gate = f(self._apply_clip(input_gate + peep_input * cell))
        forget = 1 - input_gate if vars(self)["input_forget"] else f(self._apply_clip(forget + peep_forget * cell))
        cell = forget * cell + input_gate * g(self._apply_clip(candidate))
        return [f(self._apply_clip(output + peep_output * cell)) * h(cell), cell]
