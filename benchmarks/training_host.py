"""What a host of `benchmarks.training` runs. All methods share the model, optimiser, schedule and text."""

import contextlib
import itertools
import math
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import ringlet
import ringlet.torch
from benchmarks.harness import note
from benchmarks.training_methods import AUTO, BATCH, METHODS, PATIENCE
from benchmarks.training_tasks import fine_tune, from_scratch
from examples.gpt import CONTEXT
from lab import listen, report
from ringlet._training.data.balancer import _busy_clock

WARM_UP = 0.05


class Training:
    """One run. `progress` trains, and yields the tokens that all hosts have seen after each step or round."""

    def __init__(self, name, settings, *, data, model, steps, seed, rank, group_name, hosts=2, batch=BATCH):
        """`steps` counts those of `hosts` hosts. A method for one host takes more, for the same tokens."""
        method = METHODS[name]
        self._windows, self._validation = data
        self._hosts, self._batch = 1 if method.kind == "alone" else hosts, batch
        self._steps, self._seed, self._rank = steps * hosts // self._hosts, seed, rank
        self._step_tokens = self._hosts * batch * CONTEXT
        self.tokens = self._steps * self._step_tokens
        self._on_gpu = self._windows.is_cuda
        options = method.options | settings
        self._lr, self._balanced = options.pop("lr"), options.pop("balanced", False)
        betas = options.pop("beta1", 0.9), 0.95
        if isinstance(options.get("compression"), dict):
            options["compression"] = ringlet.Compression(**options["compression"])
        torch.manual_seed(seed)
        self._model = model().to(self._windows.device)
        if self._on_gpu:
            # Runs share the GPU, and one that launched each small kernel by itself would keep it idle.
            torch.backends.cuda.matmul.allow_tf32 = True
            torch.cuda.make_graphed_callables(self._model, (self._windows[:batch].clone(),))
        self._trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, self._lr, betas, weight_decay=0.1, fused=True)
        self.group = None
        if method.kind in ("averager", "diloco"):
            self.group = ringlet.join(group_name, size=hosts, timeout=PATIENCE)
        self.progress = getattr(self, f"_{method.kind}")(**options)

    def validation_loss(self):
        self._model.eval()
        with torch.no_grad():
            batches = self._validation.split(1024 if self._on_gpu else BATCH)
            total = sum(self._model(batch).item() * len(batch) for batch in batches)
        self._model.train()
        return total / len(self._validation)

    def _update(self, optimizer, done):
        """`done` is the fraction of the run that this update completes."""
        factor = min(done / WARM_UP, 0.02 + 0.98 * (1 - done) / (1 - WARM_UP))
        optimizer.param_groups[0]["lr"] = self._lr * factor
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def _alone(self, model=None):
        shuffler, hosts = torch.Generator().manual_seed(self._seed), self._hosts
        passes = math.ceil(self._steps * hosts * self._batch / len(self._windows))
        order = torch.cat([torch.randperm(len(self._windows), generator=shuffler) for _ in range(passes)])
        batches = order.to(self._windows.device).split(self._batch)[self._rank % hosts :: hosts]
        for step, batch in enumerate(batches[: self._steps], 1):
            (model or self._model)(self._windows[batch]).backward()
            self._update(self._optimizer, step / self._steps)
            yield step * self._step_tokens

    def _ddp(self, rank=None):
        # With several buckets, the hook's chained all-reduces can start in different orders on Gloo.
        cap = 100 if rank or self._on_gpu else 2
        model = torch.nn.parallel.DistributedDataParallel(
            self._model, bucket_cap_mb=cap, gradient_as_bucket_view=True
        )
        if rank:
            state = powerSGD_hook.PowerSGDState(
                None, rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return self._alone(model)

    def _averager(self, compression):
        # A graph yields all gradients at once, so on the GPU small buckets would only add waits.
        options = {"bucket_bytes": 100 << 20} if self._on_gpu else {}
        options |= {"optimizer": self._optimizer} if compression == AUTO else {}
        averager = ringlet.torch.Averager(self._model, self.group, compression=compression, **options)

        def train(windows, done):
            averager.backward(self._model(windows), weight=len(windows))
            self._update(self._optimizer, (done + 1) / self._steps)

        return self._in_steps(train, **({"averager": averager} if compression == AUTO else {}))

    def _diloco(self, **options):
        optimizer = ringlet.torch.DiLoCo(self._optimizer, self.group, **options)

        def train(windows, done):
            batches = windows.split(self._batch)
            for index, batch in enumerate(batches, 1):
                self._model(batch).backward()
                self._update(optimizer, (done + length * index / len(batches)) / self._steps)
            if done + length >= self._steps:
                optimizer.synchronize()

        length = optimizer.local_steps
        return self._in_steps(train, optimizer, length)

    def _in_steps(self, train, diloco=None, length=1, **state):
        if self._steps % length:
            raise ValueError(f"{self._steps} steps are not a whole number of rounds of {length}")
        sampler = ringlet.Sampler(len(self._windows), length * self._batch, seed=self._seed)
        state |= {"model": self._model, "optimizer": diloco or self._optimizer, "sampler": sampler}
        if self._balanced:
            state["balancer"] = ringlet.Balancer(self.group, sampler=sampler, diloco=diloco)
        # A step ends only when the next is asked for, and the balancer must not take a pause for work.
        for step in self.group.steps(self._steps // length, state):
            if step.index:
                paused = _busy_clock()
                yield step.index * length * self._step_tokens
                if self._balanced:
                    state["balancer"]._began += _busy_clock() - paused
            train(self._windows[torch.from_numpy(sampler.batch())], step.index * length)
        yield self.tokens


def learn(name, settings, *, points, validate=True, from_start=False, **setup):
    """Rows of tokens, validation loss and seconds. The clock stands still for validation."""
    training = Training(name, settings, **setup)
    total, curve, seconds = training.tokens, [], 0.0

    def record(tokens):
        if validate:
            curve.append([tokens, round(training.validation_loss(), 4), round(seconds, 2)])
            note(f"{name}: {curve[-1]}")

    with training.group or contextlib.nullcontext():
        if from_start:
            record(0)
        resumed = time.perf_counter()
        for before, tokens in itertools.pairwise(itertools.chain([0], training.progress)):
            if tokens * points // total > before * points // total:
                seconds += time.perf_counter() - resumed
                record(tokens)
                resumed = time.perf_counter()
    return curve


def start_gloo(store, rank):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)


def run_curves(rank, store, text, device):
    """Carry out the runs that the parent names, until it names None."""
    start_gloo(store, rank)
    task = from_scratch(text, device)
    while (order := listen(timeout=24 * 3600)) is not None:
        report("curve", learn(**order, **task, rank=rank))


def run_once(order, rank, text, device, pretrained):
    task = fine_tune(text, device, pretrained) if pretrained else from_scratch(text, device)
    # The others' losses would not be used.
    return learn(**order, **task, rank=rank, validate=rank == 0, from_start=True)


def run_turns(rank, store, text, entries):
    """Keep a run of each entry open, and time as many more steps of one as the parent asks for."""
    start_gloo(store, rank)
    setup = from_scratch(text, "cpu") | {"steps": 12_000, "seed": 0, "rank": rank}
    with contextlib.ExitStack() as stack:
        runs, seen = [], [0] * len(entries)
        for index, (name, settings) in enumerate(entries):
            runs.append(Training(name, settings, group_name=f"entry-{index}", **setup))
            stack.enter_context(runs[-1].group or contextlib.nullcontext())
        while (order := listen(timeout=3600)) is not None:
            index, count, ranks = order
            dist.barrier()
            started, before = time.perf_counter(), seen[index]
            if rank in ranks:
                *_, seen[index] = itertools.islice(runs[index].progress, count)
            report("turn", [seen[index] - before, time.perf_counter() - started])
