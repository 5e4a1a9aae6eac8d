"""torch tensors. A lazily negated tensor takes the same staged route as one on a GPU, so it always runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lab import needs_module
from ringlet._arrays import flatten
from ringlet._dtypes import dtype_name


@pytest.fixture
def torch():
    needs_module("torch")
    import torch

    return torch


@pytest.fixture(params=["cpu", "negated", "cuda", "mps"])
def place(request, torch):
    """Moves a tensor's values to one kind of memory."""
    if request.param == "negated":
        return lambda tensor: torch._neg_view(-tensor)
    if request.param != "cpu" and not getattr(torch, request.param).is_available():
        pytest.skip(f"this machine has no {request.param} device")
    return lambda tensor: tensor.to(request.param)


def elsewhere(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.mark.parametrize(
    "name", ["bool", "uint16", "int64", "float16", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_cpu_tensors_are_viewed_without_a_copy(torch, name):
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, name)).T[1:]
    tree = flatten(x, write=True)
    (source,) = tree.sources
    assert (dtype_name(source.dtype), source.shape, source.ctypes.data) == (name, (3, 3), x.data_ptr())
    stacked = tree.rebuild([np.stack([source, source])])
    assert stacked.dtype == x.dtype and stacked.tolist() == [x.tolist()] * 2


def test_a_tree_holds_its_result_when_another_thread_has_finished(torch, place):
    def leaves(scale):
        grid = torch.arange(12.0).reshape(3, 4) * scale
        return [grid.T, grid.bfloat16(), torch.tensor(3 * scale), torch.empty(0, 2), grid.half()[0, :3]]

    base = place(torch.ones(6))
    x = [*map(place, leaves(1)), base[::2]]
    x[0] = torch.nn.Parameter(x[0])
    tree = flatten(x, write=True)
    for source, expected in zip(tree.sources, flatten(leaves(1), write=False).sources, strict=False):
        assert source.shape == expected.shape and source.tobytes() == expected.tobytes()
    results = flatten([*leaves(2), torch.zeros(3)], write=False).sources
    for target, result in zip(tree.targets, results, strict=True):
        target[...] = result
    assert elsewhere(tree.finish) is x
    assert [leaf.tolist() for leaf in x[:-1]] == [leaf.tolist() for leaf in leaves(2)]
    assert base.tolist() == [0, 1] * 3
    assert x[0].requires_grad and x[0].is_leaf


def test_rebuild_keeps_device_and_dtype(torch, place):
    x = {"a": place(torch.arange(3).bfloat16()), "b": np.ones(1)}
    tree = flatten(x, write=False)
    result = elsewhere(tree.rebuild, [np.stack([source] * 2) for source in tree.sources])
    assert (result["a"].device, result["a"].dtype) == (x["a"].device, torch.bfloat16)
    assert result["a"].tolist() == [[0, 1, 2]] * 2 and type(result["b"]) is np.ndarray


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, x]], ids=["alone", "twice"])
def test_autograd_notices_a_write_but_not_a_read(torch, place, wrap):
    weight = place(torch.ones(2)).requires_grad_()
    loss = (weight * weight).sum()
    flatten(wrap(weight), write=False).finish()
    loss.backward(retain_graph=True)
    tree = flatten(wrap(weight), write=True)
    for target in tree.targets:
        target[...] = 5
    tree.finish()
    assert weight.tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_can_be_written(torch, place):
    with torch.inference_mode():
        x = place(torch.ones(2))
        tree = flatten(x, write=True)
    tree.targets[0][...] = 3
    assert elsewhere(tree.finish).tolist() == [3, 3]


def test_a_conjugated_view_is_read_and_written_by_value(torch, place):
    base = place(torch.tensor([1 + 2j]))
    tree = flatten(base.conj(), write=True)
    assert tree.sources[0].tolist() == [1 - 2j]
    tree.targets[0][...] = 3 + 4j
    assert tree.finish().tolist() == [3 + 4j] and base.tolist() == [3 - 4j]


def test_staging_is_reused_but_never_shared(torch, place):
    x = place(torch.ones(1000))
    if x.is_cpu and not x.is_neg():
        assert flatten(x, write=True).sources[0].ctypes.data == x.data_ptr()
        return
    failed = flatten(x, write=True)
    address = failed.targets[0].ctypes.data
    failed.targets[0][...] = 9
    failed.release()
    failed.release()
    assert x.sum() == 1000
    first, second = flatten(x, write=True), flatten(x, write=True)
    assert first.sources[0].ctypes.data == address != second.sources[0].ctypes.data
    assert first.sources[0].sum() == 1000
    if x.is_cuda:
        assert torch.from_numpy(first.sources[0]).is_pinned()


def test_the_pool_is_bounded(torch):
    from ringlet._arrays.staging import Pool

    def kept(sizes, **limits):
        pool = Pool(pinned=False, **limits)
        buffers = [pool.take(size) for size in sizes]
        for buffer in buffers:
            pool.give_back(buffer)
        again = [pool.take(size) for size in sizes]
        return [any(buffer is other for other in again) for buffer in buffers]

    assert kept([8000, 8000, 8000, 20_000], max_bytes=16384) == [False, True, True, False]
    assert kept([1, 1, 1], max_buffers=1) == [False, False, True]


def test_copies_follow_the_callers_cuda_stream(torch):
    if not torch.cuda.is_available():
        pytest.skip("this machine has no cuda device")
    x = torch.zeros(1 << 20, device="cuda")
    # Allocating pinned memory and loading a kernel both wait for the whole device, so get them over with.
    flatten(x.fill_(0), write=True).finish()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tree = flatten(x.fill_(1), write=True)
        assert (tree.sources[0] == 1).all()
        torch.cuda._sleep(200_000_000)
        before = x.clone()
    tree.targets[0][...] = 2
    elsewhere(tree.finish)
    assert stream.query()
    assert (before == 1).all() and (x == 2).all()


@pytest.mark.filterwarnings("ignore")
def test_unusable_tensors_are_refused_by_path(torch, place):
    from torch.masked import masked_tensor

    for tensor, error, words in [
        (torch.eye(2).to_sparse(), TypeError, "is a sparse"),
        (torch.eye(2).to_sparse_csr(), TypeError, "is a sparse"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "is a sparse or nested"),
        (torch.empty(2, device="meta"), TypeError, "is on the meta device"),
        (torch.nn.LazyLinear(2).weight, TypeError, "is not initialised"),
        (torch.empty(2, dtype=torch.complex32), TypeError, "has the element type torch.complex32"),
        (masked_tensor(torch.ones(2), torch.ones(2).bool()), TypeError, "is a MaskedTensor"),
        (place(torch.ones(1)).expand(3), ValueError, "has elements that share memory"),
    ]:
        with pytest.raises(error, match=rf"^x\[0\] {words}"):
            flatten([tensor], write=True)
