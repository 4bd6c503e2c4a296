"""A streamed weight behaves as the tensor that it stands for."""

import copy
import gc
import io
import os
import threading
import time

import pytest
import torch
from safetensors.torch import save_file
from support.models import STREAMED, Toy, attached, is_streamed, on_meta, same_bits, seeded
from torch import nn

import tensorweir

X = torch.randn(3, 640, generator=torch.Generator().manual_seed(0))
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.fixture
def pair(tmp_path):
    return attached(Toy, tmp_path)


def agree(pair, x=X, **keywords):
    with torch.no_grad():
        return all(same_bits(*(model(x, **keywords) for model in pair)) for _ in range(2))


READS = {
    "itself": lambda w: w,
    "slice": lambda w: w[3:40:2, -7:],
    "transposed": lambda w: w.T.reshape(-1),
    "chunk": lambda w: w.chunk(3, dim=1)[2].contiguous(),
    "unbind": lambda w: w.view(2, -1).unbind()[1],
    "expand": lambda w: w[0].expand(4, -1),
    "bytes": lambda w: w.detach().view(torch.uint8)[5],
    "half": lambda w: w.half(),
    "no-op": lambda w: w.to("cpu").float().type_as(X),
    "cat": lambda w: torch.cat([w, X]),
    "einsum": lambda w: torch.einsum("ij,kj->ik", X, w),
    "vector": lambda w: nn.functional.linear(X[0], w),
    "batched": lambda w: nn.functional.linear(X.expand(2, 3, 640).transpose(0, 1), w),
    "dropout": lambda w: nn.functional.dropout(w, training=False)[1],
    "zeros": lambda w: torch.zeros_like(w),
    "rows": lambda w: nn.functional.embedding(torch.tensor([[7, 0, 7]], dtype=torch.int32), w),
    "list": lambda w: torch.tensor(w[2].tolist()),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
    "item": lambda w: torch.tensor(float(w.detach()[4, 5])),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("read", READS)
def test_an_idle_weight_reads_right(pair, read, mode):
    with mode():
        assert same_bits(*(READS[read](model.blocks[2].weight) for model in pair))
    assert is_streamed(pair[1].blocks[2].weight)


def assign(layer):
    value = layer.weight.data * 2
    layer.weight.data = value
    value += 1


def add_to_data(layer):
    layer.weight.data += 0.5


EDITS = {
    "add": lambda layer: layer.weight.add_(1),
    "view": lambda layer: layer.weight.T[5:9].zero_(),
    "index": lambda layer: layer.weight.__setitem__((3, slice(None)), 2.0),
    "data": add_to_data,
    "assign": assign,
    "out": lambda layer: torch.mul(X[0].expand(640, -1), 2, out=layer.weight.data),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight, layer.bias], 3),
    "init": lambda layer: nn.init.eye_(layer.weight),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight.detach()).fill_(0.25),
    "through-dropout": lambda layer: torch.dropout(layer.weight, 0.5, False).mul_(2),
    "load": lambda layer: layer.load_state_dict(
        seeded(lambda: nn.Linear(640, 640), 5).state_dict()
    ),
}


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_persists_and_spares_the_checkpoint(pair, edit, mode, tmp_path):
    stored = (tmp_path / "model.safetensors").read_bytes()
    before = pair[1](X)
    earlier_view = pair[1].blocks[1].weight.detach()[3]
    with mode():
        for model in pair:
            EDITS[edit](model.blocks[1])
    assert agree(pair)
    assert not same_bits(pair[1](X), before)
    assert edit == "assign" or same_bits(earlier_view, pair[0].blocks[1].weight[3])
    assert (tmp_path / "model.safetensors").read_bytes() == stored
    assert tensorweir.stats(pair[1]).backed == 640 * 640 * 4


def test_an_edit_that_cannot_persist_raises(tmp_path):
    pair = attached(Toy, tmp_path, spill_dir=False)
    weight = pair[1].blocks[0].weight.detach()
    with pytest.raises(tensorweir.BudgetError, match=r"blocks\.0\.weight.*spill_dir"):
        weight.add_(1)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    with pytest.raises(tensorweir.Error, match="in place"):
        weight.set_()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros(640, 640).data = weight
    assert agree(pair)


def test_any_call_order(pair):
    for order in ([2, 0, 1], [2, 0, 1], [5, 5, 5, 0], [4, 3, 2, 1, 0]):
        assert agree(pair, order=order)


def test_converting_a_module_reads_and_writes_nothing(pair):
    weight = pair[1].blocks[0].weight
    for model in pair:
        model.half().to("cpu").to(torch.float32)
    stats = tensorweir.stats(pair[1])
    assert stats.bytes_written == 0
    assert stats.bytes_read < weight.nbytes * len(pair[1].blocks)  # read-ahead at most
    assert pair[1].blocks[0].weight is weight
    assert is_streamed(weight)
    assert agree(pair)
    assert agree([model.double() for model in pair], X.double())


def test_a_deep_copy_is_streamed_and_separate(pair):
    twin = copy.deepcopy(pair[1])
    assert is_streamed(twin.blocks[0].weight)
    assert isinstance(twin.blocks[0].weight, nn.Parameter)
    assert agree((pair[0], twin))
    twin.blocks[0].weight.data.zero_()
    assert agree(pair)


def test_torch_save_gives_plain_tensors(pair):
    file = io.BytesIO()
    torch.save(pair[1].state_dict(), file)
    file.seek(0)
    saved = torch.load(file)
    assert all(same_bits(saved[name], value) for name, value in pair[0].state_dict().items())


def test_autocast_keeps_no_copies(pair):
    def run(model):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return model(X), torch.is_autocast_cache_enabled()

    (expected, _), (actual, caching) = map(run, pair)
    assert same_bits(actual, expected)
    assert not caching
    assert torch.is_autocast_cache_enabled()


def test_gradients(pair):
    gradients = []
    for model in pair:
        x = X.clone().requires_grad_()
        model.requires_grad_(False)(x).sum().backward()
        gradients.append(x.grad)
    assert same_bits(*gradients)


def test_torch_modules_with_fused_paths(tmp_path):
    def build():
        encoder = nn.TransformerEncoderLayer(64, 4, batch_first=True)
        return nn.Sequential(encoder, nn.BatchNorm1d(5), nn.LSTM(64, 64))

    reference, model = attached(build, tmp_path)
    x = torch.randn(2, 5, 64)
    for training in (False, True, False):
        for each in (reference, model):
            each[1].train(training)
        with torch.no_grad():
            assert same_bits(model(x)[0], reference(x)[0])


@pytest.mark.parametrize("padding", ["", "8 bytes."])
def test_bits_do_not_depend_on_the_alignment_in_the_file(padding, tmp_path):
    reference, path = seeded(Toy), tmp_path / "model.safetensors"
    save_file(reference.state_dict(), path, metadata={"padding": padding})
    for mode in ("stream", "mmap", "pinned"):
        model = tensorweir.attach(on_meta(Toy), path, device="cpu", host_mode=mode)
        assert agree((reference, model), X[:1])


def test_a_large_table_is_read_by_row(tmp_path):
    reference, model = attached(lambda: nn.Embedding(40_000, 128), tmp_path, host_budget="8MiB")
    ids = torch.tensor([[39_999, 0, 17, 17]])
    assert same_bits(model(ids), reference(ids))
    assert same_bits(model.weight[100:108], reference.weight[100:108])
    assert tensorweir.stats(model).bytes_read < 1 << 20
    with pytest.raises(IndexError):
        model(ids + 1)
    assert same_bits(model.weight.sum(), reference.weight.sum())


def test_an_exception_in_a_pass_leaves_the_model_usable(tmp_path):
    pair = attached(Toy, tmp_path, host_budget="4MiB")
    kept = []
    for index in range(6):
        with pytest.raises(RuntimeError, match="shapes") as caught:
            pair[1](X[:, :5], order=[index])
        kept.append(caught)
    assert agree(pair)


def test_an_operator_on_more_weights_than_fit_raises(tmp_path):
    pair = attached(Toy, tmp_path, host_budget="4MiB")
    with pytest.raises(tensorweir.BudgetError):
        torch.cat([block.weight for block in pair[1].blocks])
    assert agree(pair)


@pytest.mark.parametrize("shared", [True, False])
def test_two_threads(shared, tmp_path):
    reference, model = attached(Toy, tmp_path, host_budget="4MiB")
    other = tensorweir.attach(on_meta(Toy), tmp_path / "model.safetensors", **STREAMED)
    environment, results = dict(os.environ), []

    def run(each):
        results.extend(agree((reference, each)) for _ in range(10))

    threads = [threading.Thread(target=run, args=[m]) for m in (model, model if shared else other)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 20
    assert os.environ == environment


def test_a_dropped_model_gives_back_its_files(tmp_path):
    def holders():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        with open("/proc/self/maps") as maps:
            return [line for line in (*links, *maps) if str(tmp_path) in line]

    pair = attached(Toy, tmp_path, host_mode="mmap")
    assert agree(pair)
    assert holders()
    del pair
    gc.collect()
    time.sleep(0.05)
    assert holders() == []
