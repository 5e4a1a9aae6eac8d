"""The asyncio interface, with several nodes in one process on loopback, and across hosts."""

import asyncio
import contextlib
import os
import socket
import threading

import numpy as np
import pytest

import ringlet
from lab import report, results
from ringlet import AutoDiscoveryBackend, AutoDiscoveryConfig, DistributedConfig, ReduceOp, RingBackend


@contextlib.asynccontextmanager
async def backends(count, **fields):
    config = AutoDiscoveryConfig(**{"name": f"test {os.getpid()}", "interface": "loopback", **fields})
    async with contextlib.AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(await AutoDiscoveryBackend.with_config(config))
            for _ in range(count)
        ]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


async def next_event(events, kind):
    async with asyncio.timeout(30):
        return await anext(event async for event in events if event.kind == kind)


def like_the_readme():
    async def main():
        backend = await AutoDiscoveryBackend.new()
        assert await backend.wait_for_peers(2, timeout=30) == 2
        context = ringlet.DistributedContext(backend)
        gradients = np.full(1000, float(socket.gethostname()[-1]), np.float32)
        await context.all_reduce(gradients, ReduceOp.MEAN)
        assert isinstance(backend, ringlet.DistributedBackend) and backend.topology.can_form_ring()
        await context.barrier()  # A member that is past it may close, and so take its links away.
        assert backend.peer_id_string() == ringlet.NodeIdentity.load_or_generate().peer_id
        facts = context.rank, context.is_master, context.world_size, context.metrics_snapshot().operations
        await backend.close()
        return *facts, gradients[0]

    return asyncio.run(main())


def test_three_hosts_with_no_configuration(lab):
    outcomes = sorted(results([host.start(like_the_readme) for host in lab.hosts(3)]))
    assert outcomes == [[rank, rank == 0, 3, 2, 1.0] for rank in range(3)]


def test_the_ring_forms_once_survives_a_cancelled_caller_and_can_be_retried():
    async def main():
        threads = threading.active_count()
        async with backends(2, peer_timeout=4, size=2) as (a, b):
            with pytest.raises(ringlet.JoinTimeout, match="not yet ready to join"):
                await a.establish_ring()
            assert not a.is_ring_ready and "peer_count=1" in repr(a) and a.peer_id in repr(a)

            cancelled, *callers = [asyncio.create_task(a.establish_ring()) for _ in range(4)]
            await asyncio.sleep(0)
            cancelled.cancel()
            await asyncio.gather(b.establish_ring(), *callers)
            assert a.is_ring_ready and {a.rank, b.rank} == {0, 1} and a.metrics_snapshot().view_changes == 0

            arrays = [[np.full(size, side + 1.0) for size in (3, 100_000, 7)] for side in (0, 1)]
            await asyncio.gather(
                *(side.all_reduce(x) for side, xs in zip((a, b), arrays, strict=True) for x in xs)
            )
            assert all((x == 3).all() for xs in arrays for x in xs)
        with pytest.raises(ringlet.RingletError, match="closed"):
            await a.barrier()
        async with asyncio.timeout(10):
            while threading.active_count() > threads:
                await asyncio.sleep(0.01)

    asyncio.run(main())


def test_byte_buffers_are_read_as_float32():
    async def main():
        async with backends(2, size=2) as (a, b):
            buffers = [bytearray(np.float32([1, value]).tobytes()) for value in (2, 5)]
            returned, _ = await asyncio.gather(
                a.all_reduce(buffers[0], ReduceOp.MAX), b.all_reduce(buffers[1], "max")
            )
            assert returned is buffers[0] and np.frombuffer(returned, np.float32).tolist() == [1, 5]
            with pytest.raises(ValueError, match="multiple of 4"):
                await a.all_reduce(bytearray(7))
            with pytest.raises(ValueError, match="misaligned"):
                await a.all_reduce(memoryview(bytearray(9))[1:])
            with pytest.raises(TypeError, match="read-only"):
                await a.all_reduce(bytes(8))

    asyncio.run(main())


def test_cancelling_an_operation_leaves_the_ring_and_the_rest_can_form_another():
    async def main():
        async with backends(3) as (a, b, c):
            await asyncio.gather(*(backend.establish_ring() for backend in (a, b, c)))
            x = np.ones(10)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(a.all_reduce(x), 0.1)
            assert (x == 1).all() and not a.is_ring_ready
            with pytest.raises(ringlet.PeerLost):
                await b.all_reduce(np.ones(10))
            with pytest.raises(ringlet.PeerLost):
                await c.all_reduce(np.ones(10))
            await asyncio.gather(b.establish_ring(), c.establish_ring())
            await asyncio.gather(b.all_reduce(x), c.all_reduce(np.ones(10)))
            assert (x == 2).all() and b.world_size == 2

    asyncio.run(main())


def test_events_and_messages_reach_a_reader_however_late():
    async def main():
        async with backends(2, profile=ringlet.NodeProfile(chip="abacus")) as (a, b):
            await asyncio.gather(a.wait_for_peers(1), b.wait_for_peers(1))
            assert [node.profile.chip for node in a.topology.nodes] == ["abacus"] * 2
            events = a.events()
            assert [(await anext(events)).kind for _ in range(2)] == ["discovered", "connected"]
            await b.send_message(a.peer_id, b"hello")
            message = await next_event(events, "message")
            assert (message.data, message.peer_id) == (b"hello", b.peer_id)
            with pytest.raises(ValueError, match="limit"):
                await b.send_message(a.peer_id, bytes(1 << 20))
            with pytest.raises(ringlet.PeerLost, match="nobody"):
                await b.send_message("nobody", b"")

            for number in range(2000):
                await b.send_message(a.peer_id, b"%d" % number)
            await b.close()
            async with asyncio.timeout(30):
                while a.peer_count:
                    await asyncio.sleep(0.01)
        rest = [event async for event in events]
        assert len(rest) == 1024 and rest[-3].data == b"1999"
        assert [event.kind for event in rest[-2:]] == ["disconnected", "expired"]

    asyncio.run(main())


def test_ports_and_min_peers_have_their_effect():
    async def main():
        control, data = free_ports(2)
        async with backends(1, discovery_port=control, gradient_port=data, min_peers=2, peer_timeout=2) as (
            a,
        ):
            for port in control, data:
                socket.create_connection(("127.0.0.1", port)).close()
            with pytest.raises(ringlet.RingletError, match=f"port {control}"):
                await AutoDiscoveryBackend.with_config(AutoDiscoveryConfig(0, control, interface="loopback"))
            async with backends(1, peer_timeout=2) as (b,):
                with pytest.raises(ringlet.JoinTimeout, match="Found 2"):
                    await a.wait_for_peers(2)
                outcomes = await asyncio.gather(
                    a.establish_ring(), b.establish_ring(), return_exceptions=True
                )
                assert [type(outcome) for outcome in outcomes] == [ringlet.JoinTimeout] * 2

    asyncio.run(main())


def test_a_ring_of_listed_nodes_takes_its_ranks_from_the_list():
    async def node(nodes, rank):
        async with await RingBackend.new(DistributedConfig(nodes, rank)) as backend:
            x = np.eye(3)[rank] * (backend.rank + 1)
            return (await ringlet.DistributedContext(backend).all_reduce(x)).tolist()

    async def main():
        nodes = [f"127.0.0.1:{port}" for port in free_ports(3)]
        assert await asyncio.gather(*(node(nodes, rank) for rank in (2, 0, 1))) == [[1, 2, 3]] * 3
        with pytest.raises(ringlet.JoinTimeout, match=f"{nodes[1]} gave no answer in . tries"):
            await RingBackend.new(DistributedConfig(nodes[:2], 0, max_retries=1))
        with pytest.raises(ringlet.JoinTimeout, match=r"after 0\.2 s"):
            await RingBackend.new(DistributedConfig(nodes[:2], 0, connection_timeout_ms=200))
        with pytest.raises(ValueError, match="rank must be from 0 to 2"):
            await RingBackend.new(DistributedConfig(nodes, 3))

    asyncio.run(main())


def count_steps(founder):
    async def main():
        config = AutoDiscoveryConfig(elastic=True, size=1 if founder else None)
        async with await AutoDiscoveryBackend.with_config(config) as backend:
            total, together = np.array([100.0 * founder]), np.zeros(1)
            async for step in backend.steps(10**6, {"total": total, "together": together}):
                with step:
                    total += await backend.all_reduce(np.ones(1), "mean")
                    together += backend.world_size == 2
                    report("step") if step.index == 5 else await asyncio.sleep(0.005)
                if together == 20:
                    return total[0] - step.index

    return asyncio.run(main())


def test_the_elastic_loop_admits_a_newcomer(local):
    founder = local.start(count_steps, True)
    founder.expect("step")
    assert results([founder, local.start(count_steps, False)]) == [101, 101]
