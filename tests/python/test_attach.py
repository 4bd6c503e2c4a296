"""`attach` against `load_state_dict`."""

import pytest
import torch
from safetensors.torch import save_file
from support.messages import warnings_logged
from support.models import STREAMED, is_streamed, on_meta, same_bits, seeded
from torch import nn

import tensorweir


class Odd(nn.Module):
    """Its older checkpoints have other names, and half of `wide`."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(640, 640)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.lazy = nn.LazyLinear(4)
        self.convolution = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        self.gain = nn.Parameter(torch.zeros((), dtype=torch.half), requires_grad=False)
        self.norm = nn.BatchNorm1d(4)
        self.register_load_state_dict_post_hook(Odd.note)

    def _load_from_state_dict(self, state, prefix, metadata, *more):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}wide.weight"] = state.pop(f"{prefix}old") * 2
        super()._load_from_state_dict(state, prefix, metadata, *more)

    def note(self, _keys):
        self.noted = self.gain.dtype, self.gain.item()

    def get_extra_state(self):
        return {}

    def set_extra_state(self, state):
        self.extra = state


def state():
    source = seeded(Odd)
    source.lazy(torch.ones(1, 6))
    tensors = source.state_dict()
    for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
        tensors[f"normed.{old}"] = tensors.pop(f"normed.parametrizations.weight.{new}")
    tensors["gain"] = torch.tensor([0.3])
    tensors["convolution.weight"] = tensors["convolution.weight"].contiguous()
    return tensors


def assert_as_loaded(path, tensors):
    reference = seeded(Odd, 1)
    reference.load_state_dict(tensors, strict=False)
    model = tensorweir.attach(on_meta(Odd), path, **STREAMED)
    theirs = dict(reference.named_parameters()) | dict(reference.named_buffers())
    for name, ours in (*model.named_parameters(), *model.named_buffers()):
        assert same_bits(ours, theirs[name]), name
        assert ours.stride() == theirs[name].stride(), name
        assert ours.requires_grad == theirs[name].requires_grad, name
    assert model.noted == reference.noted
    assert model.lazy(torch.ones(1, 6)).shape == (1, 4)
    return model


def test_hooks_convert_an_old_checkpoint(tmp_path):
    tensors = dict(state())
    tensors["old"] = tensors.pop("wide.weight")
    del tensors["_extra_state"], tensors["norm.num_batches_tracked"]
    save_file(tensors, tmp_path / "old.safetensors")
    assert_as_loaded(tmp_path / "old.safetensors", tensors)


def test_versions_and_extra_state_come_with_a_torch_file(tmp_path):
    tensors = state()
    tensors["_extra_state"] = {"steps": [1, b"\xff"], "table": torch.randn(3, 2).T}
    torch.save(tensors, tmp_path / "new.pt")
    model = assert_as_loaded(tmp_path / "new.pt", tensors)
    assert is_streamed(model.wide.weight)
    assert model.extra["steps"] == [1, b"\xff"]
    assert same_bits(model.extra["table"], tensors["_extra_state"]["table"])
    tensors["_extra_state"] = {"folder": tmp_path}
    torch.save(tensors, tmp_path / "new.pt")
    with warnings_logged("_extra_state is left out.*pathlib"):
        assert not hasattr(tensorweir.attach(on_meta(Odd), tmp_path / "new.pt"), "extra")


def test_a_class_with_its_own_load_state_dict(tmp_path):
    class Prefixed(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({k.removeprefix("module."): v for k, v in state.items()})

    weight = torch.randn(4, 4)
    save_file({"module.weight": weight}, tmp_path / "a.safetensors")
    model = tensorweir.attach(on_meta(lambda: Prefixed(4, 4, bias=False)), tmp_path, **STREAMED)
    assert same_bits(model.weight, weight)
    with pytest.raises(tensorweir.CheckpointError, match=r'Missing key.*"bias"'):
        tensorweir.attach(on_meta(lambda: Prefixed(4, 4)), tmp_path, **STREAMED)


def test_each_hook_sees_what_load_state_dict_shows_it(tmp_path):
    def watched(seen):
        shared = nn.Linear(2, 2)
        root = nn.ModuleDict({"list": nn.ModuleList(nn.Linear(2, 2) for _ in range(11))})
        root.update({"list1": shared, "again": shared, "absent": None})
        for module in root.modules():
            module.register_load_state_dict_pre_hook(
                lambda _, names, prefix, *__: seen.append((prefix, sorted(names)))
            )
            module.register_load_state_dict_post_hook(
                lambda _, keys: seen.append([sorted(each) for each in keys])
            )
        return root

    tensors = {name: torch.randn(each.shape) for name, each in watched([]).state_dict().items()}
    del tensors["list.1.bias"]
    tensors |= {name: torch.ones(1) for name in ("list", "list.11.bias", "absent.bias")}
    save_file(tensors, tmp_path / "a.safetensors")
    theirs, ours = [], []
    watched(theirs).load_state_dict(tensors, strict=False)
    tensorweir.attach(watched(ours), tmp_path, **STREAMED)
    assert ours == theirs
    assert ours[-1][0] == ["list.1.bias"]


def test_the_error_of_a_hook_names_the_file(tmp_path):
    model = on_meta(lambda: nn.Linear(2, 2))
    model.register_load_state_dict_pre_hook(lambda *given: given[-1].append("too old"))
    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "a.safetensors")
    with pytest.raises(tensorweir.CheckpointError, match=r"a\.safetensors: too old"):
        tensorweir.attach(model, tmp_path / "a.safetensors", **STREAMED)
    assert model.weight.is_meta


@pytest.mark.parametrize("options", [STREAMED, {"device": "cpu"}])
def test_a_parameter_keeps_its_class(options, tmp_path):
    class Doubling(nn.Parameter):
        def doubled(self):
            return self * 2

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = Doubling(torch.randn(640, 640)), Doubling(torch.randn(640))

        def forward(self, x):
            return x @ self.large.doubled() + self.small.doubled()

    reference, x = Layer(), torch.randn(2, 640)
    save_file(reference.state_dict(), tmp_path / "a.safetensors")
    model = tensorweir.attach(on_meta(Layer), tmp_path, **options)
    assert same_bits(model(x), reference(x)) and same_bits(model(x), reference(x))


def test_modules_that_cannot_take_their_weights_say_why(tmp_path):
    class Copying(nn.Linear):
        def _load_from_state_dict(self, state, *_):
            self.weight.data.copy_(state["weight"])

    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "a.safetensors")
    with pytest.raises(tensorweir.UnsupportedError, match="own loading code leaves weight"):
        tensorweir.attach(on_meta(lambda: Copying(2, 2)), tmp_path)
    with pytest.raises(tensorweir.UnsupportedError, match="TorchScript"):
        tensorweir.attach(torch.jit.script(nn.Linear(2, 2, device="meta")), tmp_path)
    model = on_meta(lambda: nn.Linear(2, 2))
    model.listed = [model.weight]
    with warnings_logged("listed is still on the meta device"):
        tensorweir.attach(model, tmp_path)


@pytest.mark.parametrize("streams", [True, False])
def test_scripted_parts_that_have_memory_are_filled(streams, tmp_path):
    class Mixed(nn.Module):
        def __init__(self, device):
            super().__init__()
            self.body = nn.Sequential(
                nn.Linear(640, 640, device=device), torch.jit.script(nn.Tanh())
            )
            self.head = torch.jit.script(nn.Linear(640, 4))

        def forward(self, x):
            return self.head(self.body(x))

    reference, x = Mixed("cpu"), torch.randn(2, 640)
    save_file(reference.state_dict(), tmp_path / "a.safetensors")
    model = tensorweir.attach(
        Mixed("meta"), tmp_path, **(STREAMED if streams else {"device": "cpu"})
    )
    assert is_streamed(model.body[0].weight) == streams and same_bits(model(x), reference(x))
