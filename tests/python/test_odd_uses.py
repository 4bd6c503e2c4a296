"""Uses off the common path: odd modules, incomplete folders, and other spellings of options."""

import copy
import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from support.architectures import ARCHITECTURES, IDS, helios_parts
from support.messages import warnings_logged
from support.models import STREAMED, Toy, attached, is_streamed, on_meta, same_bits, seeded
from torch import nn

import tensorweir

X = torch.ones(1, 640)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_bom(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())


@pytest.fixture
def llama(tmp_path):
    model = seeded(ARCHITECTURES["llama"].build)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    return model


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_weight_norm_keeps_no_copies(mode, tmp_path):
    def build():
        return nn.Sequential(*(nn.utils.weight_norm(block) for block in Toy().blocks))

    reference, model = attached(build, tmp_path)
    with mode():
        assert same_bits(model(X), reference(X))
        assert all(is_streamed(block.weight) for block in model)
        assert same_bits(model[1].weight, reference[1].weight)
    assert same_bits(copy.deepcopy(model)(X), reference(X))
    assert tensorweir.stats(model).bytes_written == 0


def test_parameters_in_a_flat_buffer_share_it(tmp_path):
    pair = attached(Toy, tmp_path)
    for model in pair:
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        flat.mul_(2)
    assert same_bits(*(model(X) for model in pair))
    assert tensorweir.stats(pair[1]).bytes_written == 0


def test_zeroing_a_row_of_zeros_writes_nothing(tmp_path):
    reference, table = attached(lambda: nn.Embedding(4096, 128, padding_idx=3), tmp_path)
    with torch.no_grad():
        table.weight[3].zero_()
        table.weight[3] = 0
        assert tensorweir.stats(table).bytes_written == 0
        for each in (reference, table):
            each.weight[3] = -0.0
            each.weight[4].zero_()
    assert same_bits(table.weight, reference.weight)


def test_an_element_formats_as_a_number(tmp_path):
    reference, model = attached(Toy, tmp_path)
    assert f"{model.blocks[0].weight[1, 2]:.5f}" == f"{reference.blocks[0].weight[1, 2]:.5f}"


@pytest.mark.parametrize("change", [add_bom, lambda path: edit(path, metadata=None)])
def test_an_index_from_another_tool(change, llama, tmp_path):
    change(tmp_path / "model.safetensors.index.json")
    assert same_bits(tensorweir.load(tmp_path, **STREAMED)(IDS).logits, llama(IDS).logits)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda at: shutil.rmtree(at / "tokenizer"), "tokenizer: .* missing"),
        (lambda at: shutil.rmtree(at / "vae"), "vae: .* missing"),
        (lambda at: (at / "text_encoder/config.json").unlink(), "config.json: it is missing"),
        (lambda at: edit(at / "vae/config.json", base_dim=6), "shape is not.*decoder"),
        (lambda at: edit(at / "text_encoder/config.json", d_ff=6), "shape is not"),
        (lambda at: edit(at / "model_index.json", _class_name="New"), "New. Upgrade"),
        (lambda at: add_bom(at / "model_index.json"), "model_index.json.*BOM"),
    ],
)
def test_a_faulty_pipeline_is_explained(damage, words, pipeline, tmp_path):
    damage(shutil.copytree(pipeline, tmp_path / "copy"))
    with pytest.raises(tensorweir.CheckpointError, match=words):
        tensorweir.load(tmp_path / "copy", **STREAMED)


def test_a_variant_that_is_not_there(llama, tmp_path):
    with pytest.raises(tensorweir.CheckpointError, match="no files of the variant fp16"):
        tensorweir.load(tmp_path, variant="fp16")


def test_a_dtype_dict_serves_one_model_too(pipeline):
    dtype = {"default": torch.bfloat16, "vae": torch.float16}
    for name, wanted in ("vae", torch.float16), ("text_encoder", torch.bfloat16):
        assert tensorweir.load(pipeline, subfolder=name, dtype=dtype, **STREAMED).dtype == wanted
    with warnings_logged("'vea', which is none of"):
        tensorweir.load(pipeline, dtype={"vea": torch.float16}, **STREAMED)


def test_attach_and_plan_take_the_keywords_of_load(tmp_path):
    reference = seeded(Toy).half()
    (tmp_path / "part").mkdir()
    save_file(seeded(Toy, 1).state_dict(), tmp_path / "part/model.safetensors")
    save_file(reference.state_dict(), tmp_path / "part/model.fp16.safetensors")
    where = {"subfolder": "part", "variant": "fp16"}
    model = tensorweir.attach(on_meta(Toy), tmp_path, torch_dtype="fp16", **where, **STREAMED)
    assert same_bits(model.blocks[0].weight, reference.blocks[0].weight)
    size = sum(weight.nbytes for weight in reference.parameters())
    assert tensorweir.plan(tmp_path, dtype="auto", **where).weights == size


@pytest.mark.parametrize(
    "option", [{"device": "meta"}, {"device": "gpu"}, {"resident": 1.5}, {"host_budget": 1e999}]
)
def test_a_wrong_option_is_named(option, tmp_path):
    with pytest.raises(tensorweir.Error, match=next(iter(option))):
        tensorweir.load(tmp_path, **option)


def test_another_kind_of_device_is_accepted(tmp_path):
    save_file({"w": X}, tmp_path / "model.safetensors")
    assert tensorweir.plan(tmp_path / "model.safetensors", device="xpu").weights == X.nbytes


def test_a_variant_of_a_torch_file(tmp_path):
    torch.save({"w": X}, tmp_path / "pytorch_model.bin")
    with pytest.raises(tensorweir.CheckpointError):
        dict(tensorweir.stream(tmp_path, variant="ema"))
    torch.save({"w": X * 2}, tmp_path / "pytorch_model.ema.bin")
    assert same_bits(dict(tensorweir.stream(tmp_path, variant="ema"))["w"], X * 2)
    assert same_bits(dict(tensorweir.stream(tmp_path))["w"], X)


def test_weights_in_a_training_checkpoint(tmp_path):
    torch.save({"module": {"w": X}, "epoch": 3, "optimizer": {"state": {}}}, tmp_path / "last.pt")
    assert same_bits(dict(tensorweir.stream(tmp_path))["w"], X)
    for contents, words in ({"net": {"w": X}, "ema": {"w": X}}, "net, ema"), ({"a": 1}, "no dict"):
        torch.save(contents, tmp_path / "last.pt")
        with pytest.raises(tensorweir.CheckpointError, match=f"last.pt.*{words}"):
            dict(tensorweir.stream(tmp_path))


class Unusual(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(640)
        self.frequencies = torch.arange(640.0)

    def get_extra_state(self):
        return X

    def set_extra_state(self, state):
        self.state = state


def test_attach_sees_to_state_outside_the_parameters(tmp_path):
    reference = seeded(Unusual)
    stored = reference.state_dict()
    del stored["num_batches_tracked"]
    save_file(stored, tmp_path / "model.safetensors")
    with warnings_logged("frequencies is still on the meta device"):
        model = tensorweir.attach(on_meta(Unusual), tmp_path, **STREAMED)
    assert same_bits(model.state, X)
    assert same_bits(model(X), reference(X))


def test_an_unreachable_hub_is_not_a_missing_config(tmp_path):
    with pytest.raises(tensorweir.CheckpointError, match="the hub does not give it"):
        tensorweir.load("some/model", local_files_only=True, cache_dir=tmp_path)


@pytest.mark.parametrize("beside", [{"loss": torch.tensor(0.4)}, {"model": {"width": 640}}])
def test_weights_beside_a_loss_or_settings(beside, tmp_path):
    torch.save({"model_state_dict": {"w": X}, **beside}, tmp_path / "last.pt")
    assert list(dict(tensorweir.stream(tmp_path))) == ["w"]


def test_a_built_module_whose_names_all_differ_is_refused(tmp_path):
    save_file({"module.bias": X[0]}, tmp_path / "model.safetensors")
    with pytest.raises(tensorweir.CheckpointError, match=r"module\.bias.*Pass a mapping"):
        tensorweir.attach(nn.Linear(640, 640), tmp_path, **STREAMED)


def test_new_shards_get_the_permissions_of_the_old(llama, tmp_path):
    old = set(tmp_path.glob("*.safetensors"))
    for path in old:
        path.chmod(0o600)
    tensorweir.load(tmp_path, **STREAMED).save_pretrained(tmp_path, max_shard_size="90KB")
    new = set(tmp_path.glob("*.safetensors"))
    assert new - old and {path.stat().st_mode & 0o777 for path in new} == {0o600}


def test_a_package_over_the_models_own_file_leaves_it_whole(tmp_path):
    reference, path = seeded(Toy), tmp_path / "model.pt"
    torch.save(reference.state_dict(), path)
    model = tensorweir.attach(on_meta(Toy), path, **STREAMED)
    with torch.package.PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "state", model.state_dict())
    saved = torch.package.PackageImporter(path).load_pickle("model", "state")
    assert all(same_bits(saved[name], each) for name, each in reference.state_dict().items())
    assert same_bits(model(X), reference(X))
