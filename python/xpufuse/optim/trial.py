"""The verdict on an optimizer's kernel, from two steps on made-up parameters."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.optim.batch import Batch
from xpufuse.optim.rule import Factors, Rule
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.eligibility import KERNEL_DTYPES
from xpufuse.runtime.verdicts import accuracy, ledger
from xpufuse.runtime.verdicts.accuracy import Result, find_fault
from xpufuse.runtime.verdicts.classes import describe
from xpufuse.runtime.verdicts.samples import Sampler, mapped, widened
from xpufuse.runtime.verdicts.timing import race
from xpufuse.runtime.verdicts.verdict import Verdict

_CHECKED = (3,), (67, 131), (20_000,)
_TIMED = [(1024, 1024), (1024,)] * 4
_LONGEST_CHECKED, _LONGEST_TIMED = 256, 2048
# A rate of 0 would hide any fault, and a tiny eps makes Adam's first step jump with a sign.
_NUMBERS = dict(lr=0.25, eps=0.01, weight_decay=0.125, dampening=0.25)


def why_not_by_trial(
    rule: Rule, backend: Backend, like: Tensor, factors: Factors | None = None
) -> str | None:
    """A step's class has no sizes, so that a group is never divided."""
    if not ledger.is_measuring(backend, like):
        return None
    flags = [name for name, value in rule.group.items() if value is True]
    words = [*rule.state_names(), *flags, *backend.settings_in_verdicts(rule.name)]
    kernel = "fused" if factors is None else f"from factors {describe(factors)}"
    problem = f"{rule.optimizer._stock.__name__}: {', '.join((kernel, *words))}"
    trial = partial(_hold, rule, backend, like, factors)
    return ledger.verdict_on(backend, like, problem, trial, is_brief=factors is None).objection


def _hold(
    rule: Rule, backend: Backend, like: Tensor, factors: Factors | None, is_timed: bool
) -> Verdict:
    def drawn(longest: int, shapes: Sequence[Any], dtype: torch.dtype) -> list[Any]:
        """Parameters and their gradients."""
        draw = Sampler(like.device, longest, 0, True)
        if factors is None:
            forms = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
            return [[draw.like(each, each.shape) for each in forms] for _ in range(2)]
        left = draw.like(factors.left, scale=max(draw.size(len(factors.left)), 1) ** -0.5)
        return [[draw.like(like)], [Factors(left, draw.like(factors.right))]]

    with torch.no_grad():
        for dtype in sorted(KERNEL_DTYPES, key=str) if factors is None else (torch.float32,):
            problem = drawn(_LONGEST_CHECKED, _CHECKED, dtype)
            exact = widened(problem, torch.float64, torch.device("cpu"))
            sides = _Side(rule, problem, backend), _Side(rule, problem), _Side(rule, exact)
            own, theirs, true = (each.after_two_steps() for each in sides)
            results = [Result(f"{x} in {describe(dtype)}", own[x], theirs[x], true[x]) for x in own]
            floor = accuracy.FP32_FLOOR if factors is None else accuracy.FP32_FLOOR * 10
            if fault := find_fault(results, max(floor, torch.finfo(dtype).eps)):
                return Verdict("wrong", fault)
        problem = drawn(_LONGEST_TIMED, _TIMED, torch.float32)
        ours, stock = _Side(rule, problem, backend), _Side(rule, problem)
        ours.step()
        stock.step()
        return race(ours.step, stock.step, "PyTorch", like.device)


class _Side:
    """Copies of the parameters, with a stand-in for the optimizer. PyTorch's without a back end."""

    def __init__(self, rule: Rule, problem: list[Any], backend: Backend | None = None) -> None:
        # PyTorch's step may overwrite a gradient.
        self.parameters, self.grads = mapped(Tensor.clone, problem)
        self.backend = backend
        numbers = {x: y for x, y in _NUMBERS.items() if x in rule.group}
        group = rule.group | numbers | dict(params=self.parameters)
        if group.get("nesterov"):
            group["dampening"] = 0
        if self.parameters[0].dtype == torch.float64:
            group |= dict(capturable=False, fused=False, foreach=False)
        optimizer = object.__new__(rule.optimizer.__class__)  # It may be a weak proxy.
        vars(optimizer).update(vars(rule.optimizer), param_groups=[group], state=defaultdict(dict))
        self.rule = type(rule)(optimizer, group)

    def step(self) -> None:
        pairs = zip(self.parameters, self.grads, strict=True)
        if self.backend is None:
            for parameter, grad in pairs:
                parameter.grad = grad.left.T @ grad.right if isinstance(grad, Factors) else grad
            return self.rule.reference(self.parameters, self.rule.optimizer.state)
        batch = Batch(self.rule, self.backend, self.parameters[0])
        if not all(batch.add(*pair) for pair in pairs):
            raise accuracy.Inconclusive("the kernel does not take the made-up parameters")
        batch.launch()

    def after_two_steps(self) -> dict[str, Tensor]:
        self.step()
        self.step()
        states = [self.rule.optimizer.state[each] for each in self.parameters]
        found = {name: [each[name] for each in states] for name in self.rule.state_names()}
        found["the parameter"] = self.parameters
        return {name: torch.cat([x.flatten() for x in own]) for name, own in found.items()}
