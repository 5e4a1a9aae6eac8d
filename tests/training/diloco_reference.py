"""DiLoCo for several members in one process, written from the papers with torch's own Nesterov SGD."""

import copy

import torch


def simulate(start, update, sends, *, steps, rounds, lr, momentum, overlap=0):
    """Each member's weights at the end, as lists of tensors.

    `update(member, weights)` takes one local step in place. `steps` has each member's steps in a round, and
    `sends` the step after which each tensor leaves, or None for the round's end.
    """
    shared = [tensor.clone() for tensor in start]
    outer = [torch.optim.SGD([x], lr, momentum, nesterov=momentum > 0) for x in shared]
    members = [copy.deepcopy(shared) for _ in steps]
    for _ in range(rounds):
        sent = {}
        for now in range(1, max(steps) + 1):
            for member, weights in enumerate(members):
                if now <= steps[member]:
                    update(member, weights)
            for index, x in enumerate(shared):
                leaves = sends[index] or max(steps)
                if now == leaves:
                    sent[index] = [weights[index].detach().clone() for weights in members]
                if now == leaves + overlap:
                    x.grad = sum(n * (x - own) for n, own in zip(steps, sent[index], strict=True)) / sum(
                        steps
                    )
                    outer[index].step()
                    for weights, own in zip(members, sent[index], strict=True):
                        weights[index].data += x - own
    return members
