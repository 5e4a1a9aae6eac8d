"""`compression="auto"` in a PyTorch loop: which method each step uses, and the way from one to another.

Collectives are made only where all members are at the same place: at the start of a step of the loop, in
`backward` and in `synchronize`. A loss scaler may skip one member's update, so that only applies results.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch

from ringlet._api import Group, copy_from_first, peers_of
from ringlet._collectives.compression import Compression
from ringlet._errors import RingletError
from ringlet._group.collectives import dispatcher_of
from ringlet._group.future import waited
from ringlet._log import log
from ringlet._numbers import integer
from ringlet._participant import Participant, participant_of
from ringlet._text import listed
from ringlet._training.averaging.chooser import Chooser
from ringlet._training.averaging.ladder import LADDER, LADDER_FOR_ADAM, WITHOUT_ROUNDS, Rung, Traffic
from ringlet._training.averaging.opening_broadcast import batches
from ringlet._training.averaging.settings import is_adam
from ringlet._training.averaging.streamed_rounds import StreamedRounds
from ringlet._training.averaging.switch import Switch
from ringlet.torch._apart import Apart
from ringlet.torch._names import parameters_of
from ringlet.torch._stage.devices import clock

# A step is about this many times as long as its backward pass, until one has been timed.
STEP_TO_BACKWARD = 1.5

# Takes the loss, the weight and the compression.
Averaging = Callable[[torch.Tensor | None, float, Compression | None], None]


class Auto(Participant):
    """Owns the method and, in streamed rounds, the outer weights. It goes into the state of a loop.

    A step of the loop sends its fragment before its body, except `for_trainer`: that calls `open` once it
    has dealt out its batches, as a call in flight could change the members meanwhile.
    """

    def __init__(
        self, model: torch.nn.Module, group: Group, optimizer: Any, *, for_trainer: bool = False
    ) -> None:
        self._model, self._group, self._optimizer, self._early = model, group, optimizer, not for_trainer
        self._advice = "" if for_trainer else ". Call averager.synchronize() on every member first"
        self._participant = self
        self.facts = {"compression": "auto" if optimizer else "auto, without the optimizer"}
        #: Called by `synchronize`, for what else the members must agree on.
        self.on_synchronize: Callable[[], None] = lambda: None
        self._chooser, self._apart = Chooser(group), Apart(model, self._advice)
        self._switch = Switch(group)
        self._enrolled = self._opened = False
        self._older = 0  # The fragments in flight that earlier steps sent.
        self._began: float | None = None
        # Whether an update has followed the last backward pass in rounds, or -1. The mildest rung allowed.
        self._updated, self._mildest = -1, 0
        if optimizer is not None:
            _check_optimizer(optimizer, self._trained())
            optimizer.register_step_post_hook(self._after_update)
            dispatcher_of(group).on_close(self._on_close)
        #: Whether the outer step follows the number of members. A run of release 0.1.0 goes on without.
        self.for_adam = optimizer is not None and is_adam(optimizer)

    def _rungs(self, for_adam: bool) -> tuple[Rung, ...]:
        return WITHOUT_ROUNDS if self._optimizer is None else LADDER_FOR_ADAM if for_adam else LADDER

    @property
    def _stream(self) -> StreamedRounds | None:
        return self._switch.stream

    @property
    def streaming(self) -> bool:
        return self._stream is not None

    def open(self) -> None:
        """Start this step's exchanges, unless that is done."""
        if not self._opened:
            self._opened = True
            self._chooser.ask(self._updated, self._mildest)
            if self._stream and self._apart:
                self._older = self._stream.in_flight
                self._stream.send()

    def backward(self, loss: torch.Tensor | None, weight: float, average: Averaging, *, afresh: bool) -> None:
        """`afresh` in the first step with new members, where the link is measured before it is used."""
        if self._optimizer and not self._enrolled and peers_of(self._group).looping:
            raise RuntimeError(
                'With compression="auto" and an optimizer, put the Averager in the state of group.steps(...).'
            )
        self.open()
        self._opened = False
        trained, alone, ladder = self._trained(), afresh or self.streaming, self._rungs(self.for_adam)
        device = next(iter(trained.values())).device
        began = clock(device) - waited.seconds
        if not alone:
            average(loss, weight, ladder[self._chooser.place].compression)
        elif loss is not None:
            torch.autograd.backward(loss)
        ended = clock(device) - waited.seconds
        self._note_step(began, ended)
        values = tuple(parameter.numel() for parameter in trained.values())
        bits = 8 * sum(parameter.nbytes for parameter in trained.values()) / max(sum(values), 1)
        self._note_skips()
        # Only now, when a call of this step has completed, do all members count the same members.
        traffic = Traffic(values, bits, len(self._chooser.notes()))
        rung = self._chooser.decide(ladder, traffic, afresh=afresh, mildest=self._mildest)
        self._take(rung, trained)
        if self._stream:
            self._stream.count(weight)
            self._updated = 0
            for parameter in trained.values() if all(p.grad is None for p in trained.values()) else ():
                parameter.grad = torch.zeros_like(parameter)  # A loss scaler refuses a step without any.
        elif alone:
            average(None, weight, rung.compression)

    def synchronize(self) -> None:
        if self._stream and self._apart:
            self._stream.finish()
            self._apart.end()
            self._older = 0
            self.on_synchronize()

    def begin_step(self, members: object, me: str) -> None:
        self._enrolled, self._opened = True, False
        if self._early and self._stream:
            self.open()

    def end_step(self, contributors: object) -> None:
        if self._stream:
            self._stream.receive()

    def align(self) -> None:
        self.synchronize()

    def outer_state(self) -> dict[str, Any] | None:
        return self.state_dict() if self._stream else None

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"for_adam": self.for_adam}
        if stream := self._stream:
            state |= {"rung": self._chooser.place, "turn": stream.turn, "apart": bool(self._apart)}
            # As tensors, so that `torch.load` accepts them.
            state["outer"] = {name: torch.from_numpy(array) for name, array in stream.base.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, and changes nothing, if `state` does not fit."""
        stream, place = None, self._chooser.place
        try:
            for_adam = bool(state.get("for_adam"))
            if state.keys() - {"for_adam"}:
                place, parameters = integer("rung", state["rung"], 0), parameters_of(self._model)
                weights = {name: parameters[name] for name in state["outer"]}
                stream = StreamedRounds(weights, self._group, self._rungs(for_adam)[place], state["outer"])
                stream.turn = integer("turn", state["turn"], 0) % stream.rung.steps
            apart = bool(stream and state["apart"])
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"This is not the state of such an Averager: {error!r}.") from None
        self._switch, self._older, self._updated = Switch(self._group, stream), 0, -1
        self.for_adam = for_adam
        self._chooser.place = place if stream else min(place, len(WITHOUT_ROUNDS) - 1)
        self._apart.end()
        if stream and apart:
            self._apart.begin(stream)

    def _trained(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in parameters_of(self._model).items() if each.requires_grad}

    def _note_step(self, began: float, ended: float) -> None:
        backward, previous, self._began = ended - began, self._began, began
        step = STEP_TO_BACKWARD * backward if previous is None else max(began - previous, backward)
        self._chooser.note_step(step, backward, step if peers_of(self._group).looping else backward)

    def _note_skips(self) -> None:
        """Loss scalers that have skipped different updates have different scales from then on."""
        updated, mildest = self._chooser.notes().T
        self._mildest = int(mildest.max())
        if {0, 1} <= set(updated) and not self._mildest:
            self._mildest = len(WITHOUT_ROUNDS)
            log.info('the members have skipped different updates, so compression "auto" stays with rounds')

    def _take(self, rung: Rung, trained: dict[str, torch.Tensor]) -> None:
        """Between a backward pass and its update. Nothing here reads the gradients."""
        if stream := self._stream:
            stream.receive(stream.in_flight - self._older)  # Their updates were skipped.
            self._older = 0
            if not self._apart:
                stream.resume()
        moments = functools.partial(average_moments, self._group, self._optimizer, trained)
        self._switch.take(rung, trained, self.synchronize, moments)
        if self._stream:
            self._apart.begin(self._stream)
        else:
            self._updated = -1

    def _after_update(self, optimizer: Any, *_: object) -> None:
        if self._stream:
            self._updated = int(not getattr(optimizer, "found_inf", False))  # A fused one skips by itself.
            if not peers_of(self._group).looping:
                self._stream.receive()

    def _on_close(self, error: BaseException | None) -> None:
        stream, self._switch.stream = self._stream, None
        if stream and self._apart:
            self._apart.end()
            with contextlib.suppress(RingletError):
                stream.receive()
            stream.fall_back()
            log.warning(
                "the group was closed in a streamed round, so the model has the weights that all members "
                "share, without the last %d steps at most%s",
                *(stream.rung.steps, self._advice),
            )


def _check_optimizer(optimizer: Any, trained: dict[str, torch.Tensor]) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or participant_of(optimizer):
        raise TypeError(f"optimizer must be a plain torch optimiser, not {type(optimizer).__name__}.")
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if others := [name for name, parameter in trained.items() if id(parameter) not in own]:
        raise ValueError(
            f'"auto" needs one optimizer for all trained parameters, and this lacks {listed(others)}.'
        )


def average_moments(group: Group, optimizer: Any, trained: Mapping[str, torch.Tensor]) -> None:
    """Average the moments that all members have. What has no mean, such as a count of steps, is rank 0's."""
    own = {
        f"{name}.{key}": moment
        for name, parameter in trained.items()
        for key, moment in _moments(optimizer.state.get(parameter, {})).items()
    }
    lists = peers_of(group).all_gather(msgspec.json.encode(list(own))).values()
    common = set(own).intersection(*map(msgspec.json.decode, lists))
    for batch in batches({name: own[name] for name in sorted(common)}):
        group.all_reduce(batch, "mean")
    copy_from_first(group, {"weights": trained, "optimizer": optimizer})


def _moments(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """None if the state has more than floats and counts: 8-bit codes mean nothing under another's scale."""
    rest = {k: v for k, v in state.items() if k != "step" and not isinstance(v, int | float | None)}
    plain = (type(v) is torch.Tensor and v.is_floating_point() and not v.is_sparse for v in rest.values())
    return rest if all(plain) else {}
