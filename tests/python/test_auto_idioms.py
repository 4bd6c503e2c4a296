"""Idioms from PyTorch's and the libraries' manuals work under tensorweir.auto as without it."""

import copy

import bitsandbytes
import pytest
import torch
from support.auto import patched
from support.models import same_bits, seeded
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from tensorweir import _core
from tensorweir._weights.tensor import StreamedTensor
from tensorweir.auto import _scale

WIDTH = 576
X = torch.ones(2, WIDTH)


def net(layer=nn.Linear):
    return nn.Sequential(*(layer(WIDTH, WIDTH) for _ in range(3)))


def loaded(path, layer=nn.Linear):
    model = net(layer)
    model.load_state_dict(torch.load(path))
    return model


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")
    torch.save(seeded(net).state_dict(), tmp_path / "net.pt")
    return tmp_path / "net.pt"


def rewrites_through_one_handle(path):
    with path.open("r+b") as file:
        state = torch.load(file)
        file.seek(0)
        file.truncate()
        torch.save(state, file)
    return loaded(path)(X)


def builds_from_bitsandbytes_layers(path):
    return loaded(path, bitsandbytes.nn.Linear4bit).to("cpu")(X)


def loads_tensor_subclasses(path):
    model = seeded(net)
    quantize_(model, Int8WeightOnlyConfig(), filter_fn=lambda _, name: name == "0")
    torch.save(model.state_dict(), path.with_name("int8.pt"))
    model.load_state_dict(torch.load(path.with_name("int8.pt")), assign=True)
    return model(X)


def exports_before_the_first_pass(path):
    torch.export.save(torch.export.export(loaded(path), (X,)), path.with_name("net.pt2"))
    return torch.export.load(path.with_name("net.pt2")).module()(X)


def runs_an_ensemble(path):
    models = [loaded(path), loaded(path)]
    base = copy.deepcopy(models[0]).to("meta")
    call = torch.vmap(lambda *state: torch.func.functional_call(base, state, (X,)))
    return call(*torch.func.stack_module_state(models))


@pytest.mark.parametrize(
    "script",
    [
        rewrites_through_one_handle,
        builds_from_bitsandbytes_layers,
        loads_tensor_subclasses,
        exports_before_the_first_pass,
        runs_an_ensemble,
    ],
)
def test_the_bits_of_the_plain_script(script, path):
    expected = script(path)
    with patched():
        assert same_bits(script(path), expected)


def leave_free(monkeypatch, share):
    monkeypatch.setattr(_core, "limits", lambda: (1 << 30, int(share * (1 << 30)), "a test"))


@pytest.mark.parametrize(("free", "spills"), [(0.9, False), (0.4, True)])
def test_a_merge_of_checkpoints_spills_once_memory_is_short(free, spills, path, monkeypatch):
    def merged():
        a, b = torch.load(path), torch.load(path)
        return 0.3 * a["0.weight"] + 0.7 * b["1.weight"].flip(0)

    expected = merged()
    leave_free(monkeypatch, free)
    with patched():
        result = merged()
        assert (isinstance(result, StreamedTensor) and bool(result._weight.spill)) == spills
        assert same_bits(result, expected)


@pytest.mark.parametrize(("free", "spills"), [(0.4, False), (0.2, True)])
def test_a_copy_of_a_running_model_spills_once_memory_is_short(free, spills, path, monkeypatch):
    expected = torch.load(path)["0.weight"]
    with patched():
        model = loaded(path)
        model(X)
        leave_free(monkeypatch, free)
        best = {name: each.detach().clone() for name, each in model.state_dict().items()}
        assert _scale._Options.spilled == spills * 3 * expected.nbytes
        model[0].weight.data.zero_()
        model.load_state_dict(best)
        assert same_bits(model[0].weight, expected)


def test_weights_in_buffers_wait_for_their_checkpoint_once_memory_is_short(path, monkeypatch):
    class Frozen(nn.Module):
        def __init__(self, *shape):
            super().__init__()
            self.register_buffer("weight", torch.zeros(shape))
            self.register_buffer("bias", torch.zeros(WIDTH))

        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias)

    expected = loaded(path, Frozen)(X)
    with patched():
        for free, waits in ((0.9, False), (0.4, True)):
            leave_free(monkeypatch, free)
            assert isinstance(Frozen(WIDTH, WIDTH).weight, StreamedTensor) == waits
        assert same_bits(loaded(path, Frozen)(X), expected)
