"""What a user's optimizer does, found by a few steps on small tensors: whole, resumed, apart and cut."""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from samestep.console import warn
from samestep.errors import InputError, first_line
from samestep.optim.groups import Group
from samestep.optim.optimizer import Optimizer, OptimizerFactory, Piece
from samestep.optim.state import Packed, Unpackable, pack, unpack

# What one number's update depends on: that number's past, its whole tensor, or other tensors too.
Reach = Literal["element", "tensor", "model"]
Holders = list[list[Piece]]  # what each of some processes would hold
Placing = Callable[[dict[str, Tensor]], Holders]

_STEPS = 10  # RAdam and its kind change their rule after the fifth
_RESUMED_AT = (1, 7)
_SIDES = (2, 2, 2, 130, 132)  # some rules leave a side under 128 unfactored


@dataclass(frozen=True)
class Findings:
    optimizer: torch.optim.Optimizer
    groups: list[Group]  # with the rate, the decay and the size of state that each really has
    reach: Reach
    counters: frozenset[str]


def try_optimizer(
    factory: OptimizerFactory, groups: Sequence[Group], ranks: dict[str, int], device: torch.device
) -> Findings:
    """`ranks` has each parameter's number of dimensions. Refuses what could not be trained or resumed."""
    trial = _Trial(factory, groups, ranks, device)
    try:
        [whole] = (expected := trial.steps(trial.whole)).optimizers
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"optimizer: fails on small tensors: {type(error).__name__}: {first_line(error)}. It should be a "
            "function from a list of parameter groups to a torch optimizer, whose `step` needs no argument."
        ) from error

    name = type(whole.inner).__name__
    try:
        states = {piece.name: whole.state_of(piece) for piece in whole.pieces}
    except Unpackable as error:
        raise InputError(
            f"optimizer: {name}'s state holds {error}. A checkpoint takes tensors and numbers."
        ) from None
    if lost := _kept_by_parameter(whole):
        raise InputError(
            f"optimizer: {name} keeps values for its parameters in `{lost}`, where a checkpoint cannot tell "
            "whose they are, so the run could not resume. Keep them in `state[parameter]`."
        )
    if not trial.agrees(trial.whole, expected):
        raise InputError(
            f"optimizer: {name} takes other steps once it is saved and loaded, so the run could not resume. "
            "Keep what it changes in its `state`, as tensors and numbers."
        )

    has_whole = any('"whole"' in json.dumps(state.tree) for state in states.values())
    apart = not whole.shared_state().tensors and trial.agrees(trial.apart, expected)
    reach: Reach = "model" if not apart else "tensor"
    if apart and not has_whole and trial.agrees(trial.cut, expected):
        reach = "element"

    found = [
        _as_found(group, small, whole, states) for group, small in zip(groups, trial.groups, strict=True)
    ]
    _warn_if_overridden(whole.inner)
    if callable(getattr(whole.inner, "eval", None)):  # as the schedule-free ones have
        warn(f"optimizer: {name}.eval is never called, so the weights in training are scored and exported.")
    return Findings(whole.inner, found, reach, frozenset().union(*(s.scalars for s in states.values())))


def _kept_by_parameter(whole: Optimizer) -> Any:
    """The key of what a resume would lose, though it may matter only after the trial's last step."""
    addresses = {number for piece in whole.pieces for number in (id(piece.weight), piece.weight.data_ptr())}

    def holds_tensors(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(holds_tensors, value.values() if isinstance(value, dict) else value))
        return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)

    for (_, key), value in whole.shared_entries():
        try:
            pack(value)
        except Unpackable:
            if holds_tensors(value):
                return key
        if key in addresses:
            return "state[id(parameter)]"
        if isinstance(value, dict) and addresses & value.keys() and holds_tensors(value):
            return key
    return None


def _warn_if_overridden(optimizer: torch.optim.Optimizer) -> None:
    """As in `partial(Adam, lr=1e-4)`: torch takes that for the groups that have no rate, and all have one."""
    arguments = inspect.signature(type(optimizer)).parameters
    for key in sorted({"lr", "weight_decay"} & arguments.keys()):
        given: Any = getattr(optimizer, "defaults", {}).get(key)
        usual = [None, arguments[key].default, *(group.get(key) for group in optimizer.param_groups)]
        if given not in usual:
            warn(
                f"optimizer: {type(optimizer).__name__}'s {key}={float(given):g} has no effect, since each "
                f"group has the recipe's. Set optim.{key} instead."
            )


def _as_found(group: Group, small: Group, whole: Optimizer, states: dict[str, Packed]) -> Group:
    weights = [piece.weight for piece in whole.pieces if piece.name in small.names]
    holding = [
        [own for own in whole.inner.param_groups if any(p is w for p in own["params"])] for w in weights
    ]
    if not all(holding):
        raise InputError(
            f"optimizer: {type(whole.inner).__name__} leaves out the {group.label}, such as "
            f"{group.names[0]}. Give it every group. To hold one still, set its `lr` to 0."
        )
    held = sum(tensor.nbytes for name in small.names for tensor in states[name].tensors.values())
    return replace(
        group,
        lr=float(holding[0][0].get("lr") or 0),
        weight_decay=float(holding[0][0].get("weight_decay") or 0),
        moments=held / sum(weight.nbytes for weight in weights),
    )


def _shared_trees(optimizer: Optimizer) -> list[str]:
    """Sorted, since loading may put the entries in another order."""
    return sorted(map(json.dumps, optimizer.shared_state().tree["dict"]))


class _Ending(NamedTuple):
    optimizers: list[Optimizer]
    changes: dict[str, Tensor]  # how far each tensor has moved
    shared: dict[int, dict]  # what a checkpoint at each of some steps would hold besides parameters' state


class _Trial:
    """Each group has two tensors for each number of dimensions that its parameters have."""

    def __init__(
        self, factory: OptimizerFactory, groups: Sequence[Group], ranks: dict[str, int], device: torch.device
    ) -> None:
        self._factory, self._device = factory, device
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.groups = []
        for index, group in enumerate(groups):
            own = sorted({ranks[name] for name in group.names})
            shapes = {f"{index}/{rank}/{twin}": _SIDES[5 - rank :] for rank in own for twin in "ab"}
            self._shapes |= shapes
            self.groups.append(replace(group, names=tuple(shapes)))

    def whole(self, weights: dict[str, Tensor]) -> Holders:
        return [[Piece(name, nn.Parameter(weight)) for name, weight in weights.items()]]

    def apart(self, weights: dict[str, Tensor]) -> Holders:
        [pieces] = self.whole(weights)
        return [pieces[::2], pieces[1::2]]

    def cut(self, weights: dict[str, Tensor]) -> Holders:
        flat = {name: (weight.view(-1), weight.numel() // 3) for name, weight in weights.items()}
        return [
            [Piece(name, nn.Parameter(weight[:cut])) for name, (weight, cut) in flat.items()],
            [Piece(name, nn.Parameter(weight[cut:]), cut) for name, (weight, cut) in flat.items()],
        ]

    def agrees(self, place: Placing, expected: _Ending) -> bool:
        """It resumes twice on the way, with `expected`'s shared state: a checkpoint has one process's."""
        try:
            found = self.steps(place, expected.shared)
        except Exception:  # such as a rule for matrices that is given a vector
            return False
        [whole] = expected.optimizers
        # Prodigy's sums over all tensors differ at once, though they move its rate only much later.
        is_spread = len(found.optimizers) > 1
        if is_spread and any(_shared_trees(one) != _shared_trees(whole) for one in found.optimizers):
            return False
        trees = {piece.name: whole.state_of(piece).tree for piece in whole.pieces}
        return all(
            (found.changes[name] - change).norm() <= 1e-4 * change.norm() + 1e-9
            for name, change in expected.changes.items()
        ) and all(one.state_of(p).tree == trees[p.name] for one in found.optimizers for p in one.pieces)

    def steps(self, place: Placing, shared: dict[int, dict] | None = None) -> _Ending:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        before = {name: (0.02 * draw(shape)).to(self._device) for name, shape in self._shapes.items()}
        weights, saved = {name: weight.clone() for name, weight in before.items()}, {}

        with torch.random.fork_rng(devices=[]):
            optimizers = [self._build(pieces) for pieces in place(weights)]
            for step in range(_STEPS):
                if step in _RESUMED_AT and shared:
                    optimizers = [self._reloaded(one, copy.deepcopy(shared[step])) for one in optimizers]
                elif step in _RESUMED_AT:
                    saved[step] = self._copied(optimizers[0].shared_state())
                # Of many sizes, so that a rule's own clipping shows.
                gradients = {name: draw(shape) * (2 * draw(())).exp() for name, shape in self._shapes.items()}
                for optimizer in optimizers:
                    for piece in optimizer.pieces:
                        own = gradients[piece.name].view(-1).narrow(0, piece.start, piece.weight.numel())
                        piece.weight.grad = own.to(self._device, copy=True).view_as(piece.weight)
                    optimizer.step(1.0)
        return _Ending(optimizers, {name: weight - before[name] for name, weight in weights.items()}, saved)

    def _build(self, pieces: Sequence[Piece]) -> Optimizer:
        return Optimizer(self._factory, self.groups, pieces)

    def _reloaded(self, old: Optimizer, shared: dict) -> Optimizer:
        # Other objects, as in another process.
        new = self._build([replace(piece, weight=nn.Parameter(piece.weight.data)) for piece in old.pieces])
        states = {piece.name: self._copied(old.state_of(piece)) for piece in old.pieces}
        new.load(lambda piece: states[piece.name], shared, old.updates)
        return new

    def _copied(self, packed: Packed) -> dict:
        tree = json.loads(json.dumps(packed.tree))
        return unpack(tree, lambda key, _: packed.tensors[key].clone(), self._device)
