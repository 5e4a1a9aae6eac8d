"""Gradient averaging that overlaps backward and survives changes of members.

Every member runs the same operations in the same order, whatever its own graph was: the buckets, last
parameters first; which gradients exist and which buffers changed anywhere; then those buffers. Each is a mean
over the members who took part in it, so losing one between two buckets changes no gradient's scale.

Tensors are matched by name. The buckets follow the model's own order, which is about the reverse of
backward's, unless the members' orders differ: then they follow the order of the names.
"""

import concurrent.futures
import itertools
import threading
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, SupportsFloat, cast

import numpy as np
import torch

from ringlet._api import Group
from ringlet._collectives.all_reduce import check_weight
from ringlet._collectives.compression import Compression
from ringlet._group.collectives import Collectives, dispatcher_of
from ringlet._group.future import Future
from ringlet._log import log
from ringlet._numbers import integer
from ringlet._training.arguments import check_group, twin
from ringlet._training.averaging.ladder import AUTO
from ringlet._training.averaging.loss_costs import warn_of_gradients
from ringlet._training.averaging.matching import kinds, match
from ringlet._training.averaging.opening_broadcast import broadcast_differences
from ringlet.torch._auto import Auto
from ringlet.torch._names import buffers_of, parameters_of


class _Bucket(NamedTuple):
    parameters: dict[str, torch.Tensor]
    compression: Compression | None


class Averager:
    """Averages the gradients of `model` over `group`: call its `backward` in place of `loss.backward()`.

    Gradients travel in buckets of about `bucket_bytes` while backward runs. `compression` only names the
    method: each bucket keeps its own error feedback. In a fixed group all members make their Averager
    together, and take rank 0's weights. In an elastic group `steps` does that, and the Averager stays out of
    its state.

    `compression="auto"` takes the mildest method that hides the transfer, and changes it when the link does.
    Given the `optimizer`, it may go beyond int8 to streamed rounds, in which gradients stay each member's own
    and changes of the weights travel. Then put the Averager in the state of `steps`, or else call
    `synchronize` when training ends.
    """

    __module__ = "ringlet.torch"

    def __init__(
        self,
        model: torch.nn.Module,
        group: Collectives,
        *,
        compression: Compression | Literal["auto"] | None = None,
        bucket_bytes: int = 1 << 20,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self._model, self._group = model, check_group(group)
        self._compression, self._auto = None, None
        if isinstance(compression, Auto):  # An elastic Trainer has made it, for its state.
            self._auto = compression
        elif isinstance(compression, str) and compression == AUTO:
            self._auto = Auto(model, cast(Group, group), optimizer)
        elif optimizer is not None:
            raise ValueError('optimizer= is only for compression="auto".')
        else:
            self._compression = twin(compression)
        if self._auto:
            self._participant, self._auto.on_synchronize = self._auto, self._average_changed_buffers
        self._bucket_bytes = integer("bucket_bytes", bucket_bytes, 1)
        self._buckets: list[_Bucket] = []
        self._planned_for: object = None
        # The runner and the admission of members after which the names were last matched.
        self._matched: tuple[object, int] = (None, 0)
        self._same_order = True
        warn_of_gradients(compression)
        buffers = buffers_of(model)
        start_alike(group, "Averager", parameters_of(model) | buffers)
        self._agreed = {name: buffer.detach().clone() for name, buffer in buffers.items()}

    def backward(self, loss: torch.Tensor | None, *, weight: SupportsFloat = 1.0) -> None:
        """Run `loss.backward()`, and return with each `.grad` set to its mean over the members.

        `weight` is the number of examples behind this member's gradients. To accumulate, scale each batch's
        mean loss by its share of those examples, and call plain `loss.backward()` for all but the last. A
        member with no batch passes None and a weight of 0. A parameter that only some members used counts as
        zero on the others, and one that none used keeps no gradient. Buffers that changed are averaged too.

        Raises MismatchError, naming the parameters, if the members' models differ, and what `all_reduce`
        raises. Some gradients may then be averaged and others not, so discard them.
        """
        weight = check_weight(weight, "mean")
        afresh = self._meet()
        if self._auto:
            self._auto.backward(loss, weight, self._average, afresh=afresh)
        else:
            self._average(loss, weight, self._compression)

    def synchronize(self) -> None:
        """Give every member the same weights, as for an evaluation or a file. All must call it.

        It has work to do only in the streamed rounds of `compression="auto"`. `steps` does the same at its
        end and before its checkpoints.
        """
        if self._auto:
            self._auto.synchronize()

    def state_dict(self) -> dict[str, Any]:
        """Empty without "auto". In streamed rounds it has the weights that all members share."""
        return self._auto.state_dict() if self._auto else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._auto:
            self._auto.load_state_dict(state)

    def _average(self, loss: torch.Tensor | None, weight: float, compression: Compression | None) -> None:
        sending = _Pass(self._group, self._planned_buckets(compression), weight)
        try:
            sending.run(loss)
            buffers = buffers_of(self._model)
            used = [weight > 0 and id(parameter) not in sending.unused for parameter in sending.parameters]
            changed = [not _same(buffer, self._agreed.get(name)) for name, buffer in buffers.items()]
            sending.futures.append(self._group.all_reduce_async(np.array(used + changed, np.uint8), "max"))
            anywhere = [future.result() for future in sending.futures][-1]
        except Exception:
            concurrent.futures.wait(sending.futures)  # They hold the gradients.
            raise
        for parameter, wanted in zip(sending.parameters, anywhere, strict=False):
            if not wanted:
                parameter.grad = None
        self._average_buffers(dict(itertools.compress(buffers.items(), anywhere[len(used) :])), weight)

    def _average_changed_buffers(self) -> None:
        if buffers := buffers_of(self._model):
            changed = [not _same(buffer, self._agreed.get(name)) for name, buffer in buffers.items()]
            anywhere = self._group.all_reduce(np.array(changed, np.uint8), "max")
            self._average_buffers(dict(itertools.compress(buffers.items(), anywhere)), 1.0)

    def _average_buffers(self, changed: dict[str, torch.Tensor], weight: float) -> None:
        if floats := {name: buffer for name, buffer in changed.items() if buffer.is_floating_point()}:
            self._group.all_reduce(floats, "mean", weight=weight)
        if counters := {name: buffer for name, buffer in changed.items() if name not in floats}:
            self._group.all_reduce(counters, "max")
        self._agreed |= {name: buffer.detach().clone() for name, buffer in changed.items()}

    def _meet(self) -> bool:
        """Match the models if there are new members, and say whether there are."""
        if not any(parameter.requires_grad for parameter in self._model.parameters()):
            raise ValueError("The model has no parameter that requires a gradient.")
        runner = dispatcher_of(self._group).runner("backward")
        # Members are admitted only at a pause, which ends for all in the same view.
        if self._matched == (now := (runner, runner.membership.released.epoch)):
            return False
        self._match(parameters_of(self._model), established=self._matched[0] is runner)
        self._matched = now
        return True

    def _planned_buckets(self, compression: Compression | None) -> list[_Bucket]:
        """Made anew when parameters are frozen or thawed, and after a rejoin, which outdates the feedback."""
        parameters = parameters_of(self._model)
        names = [name for name, parameter in parameters.items() if parameter.requires_grad]
        if not self._same_order:
            names.sort()
        key = (self._matched[0], repr(compression), names, [id(parameters[name]) for name in names])
        if key != self._planned_for:
            self._planned_for, self._buckets, room = key, [], 0
            for name in reversed(names):
                if room <= 0:
                    self._buckets.append(_Bucket({}, twin(compression)))
                    room = self._bucket_bytes
                self._buckets[-1].parameters[name] = parameters[name]
                room -= parameters[name].nbytes
        return self._buckets

    def _match(self, parameters: dict[str, torch.Tensor], *, established: bool) -> None:
        """Refuse a model that differs, and find out whether all members built theirs in the same order."""
        trained = kinds({name: each for name, each in parameters.items() if each.requires_grad})
        table = {name: trained.get(name, "frozen") for name in parameters}
        table |= dict.fromkeys(buffers_of(self._model), "a buffer")
        self._same_order = match(self._group, "Averager", table, established=established)
        if not self._same_order:
            log.info(
                "the members' models list their parameters in different orders, so less overlaps backward"
            )


class _Pass:
    """One backward pass. A bucket leaves once its gradients are complete and all before it have left."""

    def __init__(self, group: Collectives, buckets: list[_Bucket], weight: float) -> None:
        self._group, self._buckets, self._weight = group, buckets, weight
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters.values()]
        self.futures: list[Future[Any]] = []
        self.unused: set[int] = set()
        self._awaited = [set(map(id, bucket.parameters.values())) for bucket in buckets]
        self._bucket_of = {key: index for index, keys in enumerate(self._awaited) for key in keys}
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    def run(self, loss: torch.Tensor | None) -> None:
        if loss is not None:
            parameters: list[Any] = self.parameters
            hooks = [parameter.register_post_accumulate_grad_hook(self._ready) for parameter in parameters]
            try:
                torch.autograd.backward(loss)
            finally:
                for hook in hooks:
                    hook.remove()
        while len(self.futures) < len(self._buckets):
            self._send_next()

    def _ready(self, parameter: torch.Tensor) -> None:
        with self._lock:
            awaited = self._awaited[self._bucket_of[id(parameter)]]
            if id(parameter) not in awaited:
                raise RuntimeError(
                    "A gradient was added to twice in one backward pass, so it cannot be sent early. Use "
                    "checkpoint(..., use_reentrant=False), or call loss.backward() and then backward(None)."
                )
            awaited.remove(id(parameter))
            while len(self.futures) < len(self._buckets) and not self._awaited[len(self.futures)]:
                self._send_next()

    def _send_next(self) -> None:
        parameters, compression = self._buckets[len(self.futures)]
        for parameter in parameters.values():
            if parameter.grad is None:
                self.unused.add(id(parameter))
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                raise TypeError("Sparse gradients cannot be averaged. Make the layer with sparse=False.")
        gradients = {name: parameter.grad for name, parameter in parameters.items()}
        self.futures.append(
            self._group.all_reduce_async(gradients, "mean", weight=self._weight, compression=compression)
        )


def start_alike(group: Collectives, what: str, tensors: dict[str, torch.Tensor]) -> None:
    """Take rank 0's values, as DDP does. An elastic group gets them from `steps`, which admits newcomers."""
    if tensors and not dispatcher_of(group).node.settings.elastic:
        broadcast_differences(group, what, tensors)


def _same(buffer: torch.Tensor, agreed: torch.Tensor | None) -> bool:
    # BatchNorm's kernels write without counting a new version, so only the values can tell.
    return agreed is not None and buffer.device == agreed.device and torch.equal(buffer, agreed)
