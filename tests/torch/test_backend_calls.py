"""Every torch.distributed call, run on ringlet and on Gloo by the same three processes."""

import itertools
import os
import warnings

import pytest

from lab import Lab, needs_module, needs_namespaces, results

DTYPES = "float32 float64 float16 bfloat16 int8 uint8 int32 int64 bool complex64"
REDUCTIONS = "SUM AVG PRODUCT MIN MAX BAND BOR BXOR"
SHAPES = {"plain": (6, 2), "strided": (6, 2), "empty": (0, 2)}


class Calls:
    """Each public method makes one kind of call, and returns all that it could have written."""

    def __init__(self, group, dtype, form, shape, device="cpu"):
        import torch
        import torch.distributed as dist

        self.torch, self.dist, self.group, self.device = torch, dist, group, device
        self.dtype, self.form, self.shape = getattr(torch, dtype), form, shape
        self.rank, self.size = group.rank(), group.size()
        self.root = dist.get_global_rank(group, self.size - 1)
        self.is_root = self.rank == self.size - 1
        self.random = torch.Generator().manual_seed(self.rank)

    def new(self, rows=None):
        """Small whole numbers, whose sums and products are exact in any order."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        values = self.torch.randint(0, 4, (2, *shape), generator=self.random)
        tensor = (values[0] + 1j * values[1] if self.dtype.is_complex else values[0]).to(
            self.device, self.dtype
        )
        if self.form == "strided":
            return tensor.new_zeros(*shape[:-1], 2 * shape[-1])[..., ::2].copy_(tensor)
        return tensor

    def several(self):
        return [self.new() for _ in range(self.size)]

    def long(self):
        return self.new(self.size * self.shape[0])

    def all_reduce(self, op):
        self.dist.all_reduce(x := self.new(), op, self.group)
        return [x]

    def all_reduce_coalesced(self, op):
        return self.dist.all_reduce_coalesced([self.new(), self.new(3)], op, self.group, True).wait()

    def reduce(self, op):
        self.dist.reduce(x := self.new(), self.root, op, self.group)
        return [x] if self.is_root else []

    def reduce_scatter(self, op):
        self.dist.reduce_scatter(out := self.new(), self.several(), op, self.group)
        return [out]

    def reduce_scatter_uneven(self, op):
        parts = [self.new(rank) for rank in range(self.size)]
        self.dist.reduce_scatter(out := self.new(self.rank), parts, op, self.group)
        return [out]

    def reduce_scatter_single(self, op):
        self.dist.reduce_scatter_tensor(out := self.new(), x := self.long(), op, self.group, True).wait()
        return [out, x]

    def reduce_scatter_coalesced(self, op):
        with self.dist._coalescing_manager(self.group):
            self.dist.reduce_scatter_tensor(a := self.new(), self.long(), op, self.group)
            self.dist.reduce_scatter_tensor(b := self.new(1), self.new(self.size), op, self.group)
        return [a, b]

    def broadcast(self):
        self.dist.broadcast(x := self.new(), self.root, self.group)
        return [x]

    def all_gather(self):
        self.dist.all_gather(outs := self.several(), x := self.new(), self.group)
        return [*outs, x]

    def all_gather_single(self):
        self.dist.all_gather_into_tensor(out := self.long(), self.new(), self.group, True).wait()
        return [out]

    def all_gather_coalesced(self):
        outs = [[self.new(), self.new(1)] for _ in range(self.size)]
        self.dist.all_gather_coalesced(outs, [self.new(), self.new(1)], self.group)
        return list(itertools.chain(*outs))

    def all_gather_single_coalesced(self):
        with self.dist._coalescing_manager(self.group):
            self.dist.all_gather_into_tensor(a := self.long(), self.new(), self.group)
            self.dist.all_gather_into_tensor(b := self.new(self.size), self.new(1), self.group)
        return [a, b]

    def gather(self):
        outs = self.several() if self.is_root else None
        self.dist.gather(self.new(), outs, self.root, self.group)
        return outs or []

    def scatter(self):
        self.dist.scatter(out := self.new(), self.several() if self.is_root else None, self.root, self.group)
        return [out]

    def all_to_all(self):
        self.dist.all_to_all(outs := self.several(), self.several(), self.group)
        return outs

    def all_to_all_single(self):
        self.dist.all_to_all_single(out := self.long(), self.long(), group=self.group)
        return [out]

    def all_to_all_uneven(self):
        sent = [self.rank + 2 * other for other in range(self.size)]
        received = [other + 2 * self.rank for other in range(self.size)]
        out = self.new(sum(received))
        self.dist.all_to_all_single(out, self.new(sum(sent)), received, sent, self.group)
        return [out]

    def batch_isend_irecv(self):
        """Two tags, received in the other order."""
        dist, outs = self.dist, [self.new(), self.new()]
        ahead, behind = (dist.get_global_rank(self.group, (self.rank + d) % self.size) for d in (1, -1))
        batch = [dist.P2POp(dist.isend, self.new(), ahead, self.group, tag) for tag in (0, 1)]
        batch += [dist.P2POp(dist.irecv, outs[tag], behind, self.group, tag) for tag in (1, 0)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return outs


REDUCING = [name for name in vars(Calls) if "reduce" in name]
MOVING = [
    name
    for name in vars(Calls)
    if name.startswith(("broad", "all_g", "gather", "scatter", "all_to", "batch"))
]


def cases(whole):
    """Every dtype and form for each call; every reduction too, where the dtype has it."""
    for name in REDUCING + MOVING:
        summed = "SUM" if name in REDUCING else None
        for form, shape in SHAPES.items():
            yield name, "float32", summed, form, shape
        if whole:
            yield name, "int64", summed, "strided", (20_000, 2)
            yield from ((name, dtype, summed, "plain", (6, 2)) for dtype in DTYPES.split())
    for name, dtype, op in itertools.product(REDUCING, DTYPES.split(), REDUCTIONS.split()[1:]):
        whole_numbers = dtype.startswith(("int", "uint", "bool"))
        defined = op == "AVG" if dtype == "complex64" else op != "AVG" if whole_numbers else op[0] != "B"
        if whole and defined and (name == "all_reduce" or dtype in ("float32", "int32")):
            yield name, dtype, op, "plain", (6, 2)


def compare_with_gloo():
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("ringlet", init_method="ringlet://")
    # Gloo's groups meet through the store of ringlet://.
    pairs = [(dist.group.WORLD, dist.new_group(backend="gloo"))]
    pairs.append((dist.new_group([0, 2]), dist.new_group([0, 2], backend="gloo")))
    compared, different, refused, old_gloo = 0, [], [], torch.__version__ < "2.13"
    for ours, gloo in pairs:
        if ours == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        for case in cases(whole=ours.size() == 3):
            name, dtype, op, form, shape = case
            if old_gloo and name.startswith("reduce_scatter") and op != "SUM":
                continue  # It sums, whatever the op.
            arguments = [getattr(dist.ReduceOp, op)] if op else []
            try:
                # Gloo misreads some strided tensors, so it gets the same values laid out plainly.
                expected = getattr(Calls(gloo, dtype, "plain", shape), name)(*arguments)
            except (RuntimeError, ValueError) as error:
                dist.distributed_c10d._world.pg_coalesce_state.pop(gloo, None)
                refused.append(f"{case}: {error}")
                continue
            actual = getattr(Calls(ours, dtype, form, shape), name)(*arguments)
            try:
                torch.testing.assert_close(
                    actual, expected, **({} if op == "AVG" else {"rtol": 0, "atol": 0})
                )
            except AssertionError as error:
                different.append(f"{case} among {ours.size()}: {error}")
            compared += 1
    outcome = {"compared": compared, "different": different, "refused": refused, "old_gloo": old_gloo}
    outcome["checks"] = {check.__name__: attempt(check, torch, dist) for check in CHECKS}
    dist.destroy_process_group()
    return outcome


def attempt(check, torch, dist):
    import traceback

    try:
        check(torch, dist, dist.get_rank())
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


def objects(torch, dist, rank):
    dist.all_gather_object(gathered := [None] * 3, "x" * 100 * rank)
    assert gathered == ["", "x" * 100, "x" * 200]
    dist.broadcast_object_list(shared := [{"from": rank}], src=1)
    assert shared == [{"from": 1}]
    dist.gather_object(rank, gathered if rank == 2 else None, dst=2)
    assert rank != 2 or gathered == [0, 1, 2]
    dist.scatter_object_list(mine := [None], ["a", "bb", "ccc"], src=0)
    assert mine == [["a", "bb", "ccc"][rank]]
    if rank == 0:
        dist.send_object_list([{"a": 1}], dst=2)
    elif rank == 2:
        assert dist.recv_object_list(mine, src=0) == 0
        assert mine == [{"a": 1}]


def any_source(torch, dist, rank):
    group = dist.new_group([1, 2])
    if rank:
        dist.send(torch.tensor([rank]), 0, tag=7)
    else:
        assert {(dist.recv(x := torch.tensor([0]), tag=7), x.item()) for _ in range(2)} == {(1, 1), (2, 2)}
    if rank == 2:
        dist.send(torch.ones(2, 2), 1, group)
    elif rank == 1:
        assert dist.recv(x := torch.zeros(4), group=group) == 2
        assert x.sum() == 4
    dist.destroy_process_group(group)


def messages(torch, dist, rank):
    from datetime import timedelta

    import ringlet
    from lab import wait_until

    values = torch.arange(300_000.0)
    if rank == 0:
        dist.send(values, 1, tag=1)  # It is there before its receive.
        dist.barrier()
        for tag in range(2, 6):
            dist.isend(values * tag, 1, tag=tag)  # Nobody waits for these.
    elif rank == 1:
        outs = [torch.zeros(300_000), torch.zeros(300_000), torch.zeros(600, 500).T, torch.zeros(7)]
        works = [dist.irecv(out, 0, tag=tag) for tag, out in enumerate(outs, 2)]
        with pytest.raises(RuntimeError, match=r"recv from rank 0 \(host\d\): timed out"):
            works[0].wait(timedelta(milliseconds=20))
        dist.barrier()
        wait_until(works[0].is_completed)
        works[1].get_future().wait()
        works[2].wait()
        with pytest.raises(ringlet.MismatchError, match=r"float32\[7\]"):
            works[3].wait()
        assert not outs[3].any()
        dist.recv(early := torch.zeros(300_000), 0, tag=1)
        assert all(torch.equal(out.flatten(), values * tag) for tag, out in enumerate([early, *outs[:3]], 1))
    else:
        dist.barrier()


def uneven_lists(torch, dist, rank):
    dist.all_gather(outs := [torch.empty(n) for n in range(3)], torch.full([rank], float(rank)))
    assert [out.tolist() for out in outs] == [[], [1], [2, 2]]
    outs = [torch.empty(other + rank) for other in range(3)]
    dist.all_to_all(outs, [torch.full([other + rank], 10.0 * rank + other) for other in range(3)])
    assert [out.tolist() for out in outs] == [[10 * other + rank] * (other + rank) for other in range(3)]


def gather_into_one_tensor(torch, dist, rank):
    """Older releases of torch lack the function, but can call the method."""
    x, out = torch.full([2], float(rank)), torch.zeros(6 if rank == 1 else 0)
    if hasattr(dist, "gather_single"):
        dist.gather_single(x, out, dst=1)
    else:
        (options := dist.GatherOptions()).rootRank = 1
        dist.group.WORLD.gather_single(out, x, options).wait()
    assert out.tolist() == ([0, 0, 1, 1, 2, 2] if rank == 1 else [])


def sparse(torch, dist, rank):
    dense = [torch.zeros(4, 2), torch.eye(4, 2), torch.arange(8.0).view(4, 2)]
    dist.all_reduce(x := dense[rank].to_sparse(1))
    assert torch.equal(x.to_dense(), sum(dense))


def mesh_and_functional_collectives(torch, dist, rank):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("data", "model"))
    data, x = mesh.get_group("data"), torch.arange(3.0) + rank
    assert functional.all_reduce(x, "avg", data).tolist() == [1, 2, 3]
    assert functional.all_reduce(x, "sum", mesh.get_group("model")).tolist() == x.tolist()
    assert functional.all_gather_tensor(x[:1], 0, data).tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(x, "sum", 0, data).tolist() == [3 + 3 * rank]
    assert functional.all_to_all_single(x, None, None, data).tolist() == [rank, rank + 1, rank + 2]
    assert functional.broadcast(x, 2, data).tolist() == [2, 3, 4]
    dist.all_reduce(pending := functional.all_reduce(x, "sum", data))
    assert pending.tolist() == [9, 18, 27]


def work_goes_on_in_the_background(torch, dist, rank):
    from datetime import timedelta

    x = torch.ones(3)
    if rank == 0:  # The others enter only once this rank has come back from its call.
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match="all_reduce: timed out"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
        for other in (1, 2):
            dist.send(torch.ones(1), other)
    else:
        dist.recv(torch.ones(1), 0)
        work = dist.all_reduce(x, async_op=True)
    dist.all_reduce(x)
    assert work.is_completed()
    assert work.get_future().wait()[0] is x
    assert x.tolist() == [9, 9, 9]


def callbacks_keep_one_order(torch, dist, rank):
    """Rank 1 lets each callback finish before its next call. Rank 0 makes all its calls before any runs."""

    def follow(future):
        return dist.all_reduce(future.value()[0][:1], async_op=True).get_future().wait()[0]

    futures = []
    if rank == 2:
        dist.recv(torch.ones(1), 0)
    for length in range(2, 8):
        futures.append(dist.all_reduce(torch.ones(length), async_op=True).get_future().then(follow))
        if rank == 1:
            futures[-1].wait()
    if rank == 0:
        dist.send(torch.ones(1), 2)
    assert [future.wait().item() for future in futures] == [9] * 6


def tensors_stay_ordinary(torch, dist, rank):
    dist.all_reduce(x := torch.ones(2))
    x.untyped_storage().resize_(0)
    dist.all_reduce(x := torch.nn.Parameter(torch.tensor(1.0)))
    assert x == 3
    with torch.inference_mode():
        dist.all_reduce(x := torch.ones(1), async_op=True).wait()
    assert x == 3


def staged_tensors(torch, dist, rank):
    """A lazily conjugated tensor takes the path of one on a GPU."""
    x = torch.full([2], 1j * rank).conj()
    dist.group.WORLD.allreduce([x]).wait()
    assert x.tolist() == [-3j, -3j]
    out = torch.zeros(6, dtype=x.dtype).conj()
    dist.group.WORLD._allgather_base(out, x * rank).wait()
    assert out.tolist() == [0, 0, -3j, -3j, -6j, -6j]


def mistakes_are_named_and_the_group_goes_on(torch, dist, rank):
    import ringlet

    x = torch.ones(3)
    with pytest.raises(NotImplementedError, match="PREMUL_SUM"):
        dist.all_reduce(x, dist._make_nccl_premul_sum(2.0))
    with pytest.raises(TypeError, match=r"band.*float32"):
        dist.all_reduce(x, dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match=r"shape \[4\].*3 of shape \[3\]"):
        dist.all_gather_into_tensor(torch.ones(4), x)
    with pytest.raises(ValueError, match=r"parts \[1, 1, 2\]"):
        dist.all_to_all_single(x.clone(), x, [1, 1, 2], [1, 1, 1])
    with pytest.raises(NotImplementedError, match="pg_options"):
        dist.new_group(pg_options=dist.ProcessGroupGloo._Options())
    with pytest.raises(ringlet.MismatchError, match=r"float32\[2\]"):
        dist.all_reduce(x[: 2 + (rank == 1)])
    dist.all_reduce(x)
    assert x.tolist() == [3, 3, 3]


def store(torch, dist, rank):
    from datetime import timedelta

    shared = dist.group.WORLD.get_group_store()
    shared.set(f"key{rank}", f"value{rank}")
    assert shared.get(f"key{(rank + 1) % 3}") == b"value%d" % ((rank + 1) % 3)
    mine = [shared.add("count", 1), shared.compare_set("first", "", str(rank))]
    dist.all_gather_object(seen := [None] * 3, mine)
    assert sorted(count for count, _ in seen) == [1, 2, 3]
    assert len({winner for _, winner in seen}) == 1
    assert shared.num_keys() >= 3
    assert shared.delete_key(f"key{rank}")
    assert not shared.check([f"key{rank}"])
    with pytest.raises(RuntimeError, match="never"):
        shared.wait(["never"], timedelta(milliseconds=20))


def a_late_member_is_named(torch, dist, rank):
    from datetime import timedelta

    group = dist.new_group([0, 1])
    late = [None]
    if rank == 0:
        group.monitored_barrier(timedelta(seconds=30))
        with pytest.raises(RuntimeError, match=r"timed out after 4 s waiting for host\d") as caught:
            group.set_timeout(timedelta(seconds=4))
            dist.barrier(group)
        assert " Timed out " in str(caught.value)
        late = [str(caught.value)]
    elif rank == 1:
        group.monitored_barrier(timedelta(seconds=30))
    dist.broadcast_object_list(late)
    if rank == 1:
        assert os.uname().nodename in late[0]
        with pytest.raises(RuntimeError, match="left"):
            dist.barrier(group)  # The record that rank 0 sent can complete this before its goodbye arrives.
            dist.barrier(group)


def a_monitored_barrier_names_the_absent_at_once(torch, dist, rank):
    from datetime import timedelta

    size = dist.get_world_size()
    everyone, first, every = (dist.new_group(timeout=timedelta(seconds=60)) for _ in range(3))
    for _ in range(3):
        everyone.monitored_barrier(timedelta(seconds=30))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier in 100 ms"):
            first.monitored_barrier(timedelta(seconds=0.1))
        absent = ", ".join(map(str, range(1, size)))
        with pytest.raises(RuntimeError, match=f"Ranks {absent} failed to pass .* Rank 0 timed out in"):
            dist.monitored_barrier(every, timedelta(0), wait_all_ranks=True)
    elif rank > 1:
        with pytest.raises(RuntimeError, match=f"Rank {rank} successfully reached monitoredBarrier"):
            first.monitored_barrier(timedelta(seconds=0.1))
    dist.barrier()


CHECKS = [
    objects,
    any_source,
    messages,
    uneven_lists,
    gather_into_one_tensor,
    sparse,
    mesh_and_functional_collectives,
    work_goes_on_in_the_background,
    callbacks_keep_one_order,
    tensors_stay_ordinary,
    staged_tensors,
    mistakes_are_named_and_the_group_goes_on,
    store,
    a_late_member_is_named,
    a_monitored_barrier_names_the_absent_at_once,
]


@pytest.fixture(scope="module")
def outcomes():
    needs_module("torch")
    needs_namespaces()
    with Lab() as lab:
        hosts = lab.hosts(3)
        for host in hosts:  # As on Debian, where Gloo would listen on the loopback interface.
            host.run("tee", "-a", "/etc/hosts", input=f"127.0.1.1 {host.name}\n")
        processes = [host.start(compare_with_gloo, env={"RINGLET_SIZE": "3"}) for host in hosts]
        try:
            return results(processes, timeout=150)
        except BaseException:
            print(lab.output())
            raise


def test_every_call_gives_what_gloo_gives(outcomes):
    assert [case for outcome in outcomes for case in outcome["different"]] == []
    if outcomes[0]["old_gloo"]:  # It lacks AVG, and several calls.
        assert all(outcome["compared"] > 250 for outcome in outcomes)
        return
    # Gloo refuses complex tensors where torch does not turn them into real ones for it.
    assert [case for outcome in outcomes for case in outcome["refused"] if "complex64" not in case] == []
    assert all(outcome["compared"] > 350 for outcome in outcomes)


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_on_every_member(outcomes, check):
    for outcome in outcomes:
        assert outcome["checks"][check] == "passed", outcome["checks"][check]
