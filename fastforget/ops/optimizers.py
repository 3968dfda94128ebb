"""SGD and AdamW that move only the weights in a mask; decay and momentum leave the rest alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastforget.ops.checks import check_number
from fastforget.ops.mask import SaliencyMask, from_flat
from fastforget.ops.operator import working_dtype
from fastforget.ops.update import Step, check_mask, masked_step


class _MaskedOptimizer(torch.optim.Optimizer):
    """The mask covers the parameters of all groups, in order. State is kept in float32."""

    def __init__(self, params: ParamsT, mask: SaliencyMask, defaults: dict[str, Any]) -> None:
        for name in ("lr", "weight_decay"):
            check_number(name, defaults[name])
        super().__init__(params, defaults)
        check_mask(mask, self._params())
        self.mask = mask

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"mask": self.mask}

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _recipe(self, group: dict[str, Any], number: int) -> tuple[Step, tuple[str, ...]]:
        """The step's settings, and the names of its state tensors."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        params, index = self._params(), 0
        for group in self.param_groups:
            by_number: dict[int, list[Tensor | None]] = {}  # a skipped parameter falls behind
            for param in group["params"]:
                if param.grad is not None and self.mask.shapes[index] is not None:
                    number = self.state[param]["step"] = self.state[param].get("step", 0) + 1
                    if number not in by_number:
                        by_number[number] = [None] * len(params)
                    by_number[number][index] = param.grad
                index += 1
            for number, grads in by_number.items():
                step, names = self._recipe(group, number)
                states = (self._state(name, params, grads) for name in names)
                masked_step(params, grads, self.mask, step, *states)
        return loss

    def _state(
        self, name: str, params: list[Tensor], grads: list[Tensor | None]
    ) -> list[Tensor | None]:
        for param, grad, order in zip(params, grads, self.mask.orders, strict=True):
            if grad is not None and name not in self.state[param]:
                zeros = param.new_zeros(param.numel(), dtype=working_dtype(param))
                self.state[param][name] = from_flat(zeros, param.shape, order)
        return [
            None if g is None else self.state[p][name] for p, g in zip(params, grads, strict=True)
        ]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # which rounds the state to each parameter's dtype
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, param in zip(keys, self._params(), strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor):
                    self.state[param][name] = value.to(
                        param.device, working_dtype(param), copy=True
                    )


class MaskedSGD(_MaskedOptimizer):
    """`torch.optim.SGD` inside the mask."""

    def __init__(
        self,
        params: ParamsT,
        mask: SaliencyMask,
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        check_number("momentum", momentum)
        super().__init__(
            params, mask, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        )

    def _recipe(self, group: dict[str, Any], number: int) -> tuple[Step, tuple[str, ...]]:
        step = Step(float(group["lr"]), group["weight_decay"], group["momentum"])
        return step, ("momentum_buffer",) if group["momentum"] else ()


class MaskedAdamW(_MaskedOptimizer):
    """`torch.optim.AdamW` inside the mask."""

    def __init__(
        self,
        params: ParamsT,
        mask: SaliencyMask,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        check_number("eps", eps)
        for beta in betas:
            check_number("betas", beta, high=1 - 1e-9)
        super().__init__(
            params, mask, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _recipe(self, group: dict[str, Any], number: int) -> tuple[Step, tuple[str, ...]]:
        beta1, beta2 = group["betas"]
        step = Step(float(group["lr"]), group["weight_decay"], beta1, beta2, group["eps"], number)
        return step, ("exp_avg", "exp_avg_sq")
