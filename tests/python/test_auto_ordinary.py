"""What a program loads itself under tensorweir.auto serves as any tensor does."""

import numpy as np
import pytest
import safetensors.torch as st
import torch
from support.auto import patched
from support.models import is_streamed, same_bits, seeded
from torch import nn

WIDTH = 520  # an edit to a weight would need a spill file
X = torch.ones(2, WIDTH)


def net():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))


def filled(state):
    model = net().requires_grad_(False)
    model.load_state_dict(state)
    return model


def reads_arrays(state):
    sums = [torch.tensor(np.asarray(each).sum()) for each in state.values()]
    model = filled(state)
    before = model(X)
    sums += [torch.tensor(each.numpy().sum()) for each in model.parameters()]
    return model, [before, *sums]


def edits_an_array(state):
    first, second = state["0.weight"].numpy(), state["0.weight"][3].numpy()
    first[3] = 1
    state["0.weight"].mul_(2)
    return filled(state), [torch.tensor(first), torch.tensor(second)]


def prunes_between_passes(state):
    model = filled(state)
    results, array = [model(X)], model[0].weight.data.cpu().numpy()
    results.append(model(X))
    array[array < 0] = 0
    del array
    model[2].weight.numpy()
    return model, results


def assigns_data(state):
    model, buffer, average = filled(state), torch.zeros(1), torch.zeros(1)
    buffer.data = state["2.weight"][3:].t()
    state["2.weight"].add_(1)
    model(X)
    average.data = model[0].weight.data
    average.mul_(2)
    assert type(buffer) is type(average) is torch.Tensor
    return model, [buffer, average]


def prints(state):
    model = filled(state)
    return model, [torch.tensor(list(f"{state['0.weight']!r} {model[0].weight!r}".encode()))]


@pytest.mark.parametrize(
    "script", [reads_arrays, edits_an_array, prunes_between_passes, assigns_data, prints]
)
@pytest.mark.parametrize("name", ["net.pth", "net.safetensors"])
def test_a_use_of_a_weights_memory(script, name, tmp_path, monkeypatch):
    def outcome():
        model, results = script(torch.load(path) if name == "net.pth" else st.load_file(path))
        return model, [*results, model(X)]

    path = tmp_path / name
    (torch.save if name == "net.pth" else st.save_file)(seeded(net).state_dict(), path)
    _, expected = outcome()
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")
    monkeypatch.setenv("TENSORWEIR_SPILL_DIR", "off")
    with patched():
        model, ours = outcome()
    assert [same_bits(*pair) for pair in zip(ours, expected, strict=True)] == [True] * len(ours)
    assert is_streamed(model[1].weight) and model[1].weight._weight.held is None
