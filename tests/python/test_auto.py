"""What tensorweir.auto makes of a program's calls."""

import copy
import shutil
import sys
import types

import accelerate.big_modeling
import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.architectures import ARCHITECTURES, IDS, generate, helios_call, helios_parts
from support.auto import patched
from support.models import is_streamed, same_bits, seeded, streamed_share

import tensorweir
from tensorweir._loading.device_maps import device_in
from tensorweir.auto import _patches

Llama = transformers.LlamaForCausalLM


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    seeded(ARCHITECTURES["llama"].build).save_pretrained(folder)
    return folder, generate(Llama.from_pretrained(folder))


@pytest.fixture(scope="module")
def helios(tmp_path_factory):
    folder = tmp_path_factory.mktemp("helios")
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(folder)
    return folder, diffusers.HeliosPipeline.from_pretrained(folder)(**helios_call()).frames


@pytest.fixture(autouse=True)
def _auto(llama, helios, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")
    with patched():
        yield


def said(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("tensorweir:")]


def unpatched(load, *arguments, **keywords):
    """The framework's own load, which leaves weights at their addresses in the file's mapping."""
    return load.__wrapped__(load.__self__, *arguments, **keywords)


def has_hooks(model):
    return any(each._forward_pre_hooks or hasattr(each, "_hf_hook") for each in model.modules())


@pytest.mark.parametrize("device_map", [None, "auto", "cpu", {"model": "disk", "lm_head": "cpu"}])
def test_from_pretrained_streams(llama, device_map, capsys):
    folder, expected = llama
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
    assert tensorweir.stats(model).bytes_read == 0
    assert same_bits(generate(model), expected)
    assert streamed_share(model) > 0.9
    assert not has_hooks(model)
    assert sum("device_map is replaced" in line for line in said(capsys)) == bool(device_map)


PLACEMENTS = {
    "enable_model_cpu_offload": lambda pipe: pipe.enable_model_cpu_offload(),
    "enable_sequential_cpu_offload": lambda pipe: pipe.enable_sequential_cpu_offload(gpu_id=0),
    "enable_group_offload": lambda pipe: pipe.enable_group_offload("cpu", use_stream=True),
}


@pytest.mark.parametrize("call", PLACEMENTS)
def test_an_offload_call_becomes_one_plan(helios, call, capsys):
    folder, expected = helios
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    PLACEMENTS[call](pipe)
    for _ in range(2):
        assert same_bits(pipe(**helios_call()).frames, expected)
    notice, plan = said(capsys)
    assert f"{call} is replaced by a plan" in notice
    assert ("no resident blocks" in notice) == (call != "enable_model_cpu_offload")
    assert "of weights in a budget" in plan
    assert not has_hooks(pipe.transformer)


def test_components_loaded_one_by_one_share_one_budget(helios, capsys, monkeypatch):
    folder, expected = helios
    monkeypatch.setenv("TENSORWEIR_HOST_BUDGET", "64MiB")
    transformer = diffusers.HeliosTransformer3DModel.from_pretrained(folder / "transformer")
    vae = diffusers.AutoModel.from_pretrained(str(folder), subfolder="vae").to("cpu")
    pipe = diffusers.HeliosPipeline.from_pretrained(
        folder, transformer=transformer, vae=vae, device_map="balanced"
    )
    assert same_bits(pipe(**helios_call()).frames, expected)
    assert sum("in a budget of 64" in line for line in said(capsys)) == 1
    assert tensorweir.stats(vae) == tensorweir.stats(pipe.text_encoder) == tensorweir.stats(pipe)


def test_a_component_built_in_memory_gets_the_call_itself(helios):
    folder, expected = helios
    built = helios_parts()["transformer"]
    pipe = diffusers.HeliosPipeline.from_pretrained(folder, transformer=built)
    pipe.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert hasattr(built.proj_out, "_diffusers_hook")
    assert not any(hasattr(each, "_diffusers_hook") for each in pipe.vae.modules())
    assert same_bits(pipe(**helios_call()).frames, expected)


def test_accelerates_own_calls(llama):
    folder, expected = llama
    for offload in (
        lambda model: accelerate.big_modeling.cpu_offload(model, torch.device("cpu")),
        lambda model: accelerate.big_modeling.dispatch_model(model, {"": "disk"}),
    ):
        model = offload(Llama.from_pretrained(folder))
        assert same_bits(generate(model), expected)
        assert not has_hooks(model)


def test_the_manager_of_a_modular_pipeline(helios, capsys):
    manager = diffusers.ComponentsManager()
    manager.enable_auto_cpu_offload(device="cpu")
    manager.add("vae", vae := diffusers.AutoencoderKLWan.from_pretrained(helios[0] / "vae"))
    assert "enable_auto_cpu_offload is replaced" in said(capsys)[0]
    assert not hasattr(vae, "_hf_hook")


@pytest.mark.parametrize("mode", ["auto", "stream"])
def test_an_optimiser_made_before_the_first_call_still_trains(llama, mode, monkeypatch):
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", mode)

    def trained(model):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        model(IDS, labels=IDS).loss.backward()
        optimiser.step()
        return generate(model)

    model = Llama.from_pretrained(llama[0])
    assert same_bits(trained(model), trained(unpatched(Llama.from_pretrained, llama[0])))
    assert (type(model.lm_head.weight) is torch.nn.Parameter) == (mode == "auto")


def test_a_copy_and_a_call_past_the_root(llama):
    model = Llama.from_pretrained(pretrained_model_name_or_path=llama[0])
    twin = copy.deepcopy(model)
    model.model(IDS)
    assert not has_hooks(model)
    assert same_bits(generate(twin), llama[1])
    assert not has_hooks(twin)


def test_load_keeps_its_own_options(llama):
    model = tensorweir.load(llama[0], device="cpu", host_mode="pinned")
    assert type(model.lm_head.weight) is torch.nn.Parameter
    assert not has_hooks(model)


def test_a_damaged_checkpoint_raises_what_programs_catch(llama, tmp_path):
    shutil.copytree(llama[0], tmp_path, dirs_exist_ok=True)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(file.seek(0, 2) - 1001)
    with pytest.raises(OSError, match=r"model\.safetensors.*1,?001") as caught:
        Llama.from_pretrained(tmp_path)
    assert isinstance(caught.value, tensorweir.CheckpointError)


def test_added_layers_stream_if_they_are_built_and_else_get_a_notice(helios, capsys):
    def load(**keywords):
        return diffusers.AutoencoderKLWan.from_pretrained(
            helios[0] / "vae", num_res_blocks=2, **keywords
        )

    model = load(low_cpu_mem_usage=False)
    assert not any(each.is_meta for each in model.parameters())
    assert is_streamed(model.decoder.conv_in.weight) and not said(capsys)
    assert any(each.is_meta for each in load().parameters())  # as without us
    (line,) = said(capsys)
    assert "as stored) is loaded the usual way" in line and "low_cpu_mem_usage=False" in line


def test_an_engines_own_calls_are_left_alone(llama):
    engine = {"__name__": "vllm.model_executor", "Llama": Llama, "folder": llama[0]}
    assert streamed_share(eval("Llama.from_pretrained(folder)", engine)) == 0


def test_an_unknown_upstream_is_reported(capsys, monkeypatch):
    module = types.ModuleType("transformers.modeling_utils")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.delitem(_patches._replaced, f"{module.__name__}:PreTrainedModel.from_pretrained")
    _patches.apply(module)
    assert "has no transformers.modeling_utils.PreTrainedModel.from_pretrained" in said(capsys)[0]


@pytest.mark.parametrize(
    ("device_map", "device"),
    [("cuda", "cuda"), ({"a": "disk", "b": "cuda:1", "c": "cuda:0"}, "cuda:1"), ({}, "cpu")],
)
def test_the_device_of_a_map(device_map, device):
    assert device_in(device_map) == torch.device(device)


def test_a_model_that_is_compiled_or_saved_before_its_first_call(llama, tmp_path):
    model = Llama.from_pretrained(llama[0])
    model.save_pretrained(tmp_path)
    saved, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path, llama[0]))
    assert all(same_bits(saved[name], stored[name]) for name in stored)
    block = torch.compile(model.model.layers[0].mlp, backend="eager", fullgraph=True)
    states = torch.ones(1, 32)
    with torch.no_grad():
        assert same_bits(block(states), model.model.layers[0].mlp(states))
    assert streamed_share(model) > 0.9


def test_from_single_file_streams(tmp_path):
    wan = ARCHITECTURES["wan"]
    (built := seeded(wan.build)).save_pretrained(tmp_path)
    file = str(tmp_path / "diffusion_pytorch_model.safetensors")
    model = type(built).from_single_file(file, config=str(tmp_path))
    reference = unpatched(type(built).from_single_file, file, config=str(tmp_path))
    assert same_bits(wan.run(model), wan.run(reference))
    assert streamed_share(model) > 0.9


def test_an_unknown_quantisation_is_left_to_the_framework(llama, capsys):
    config = transformers.AutoConfig.from_pretrained(llama[0])
    config.quantization_config = {"quant_method": "awq", "bits": 4}
    with pytest.raises(ImportError, match="gptqmodel"):
        Llama.from_pretrained(llama[0], config=config)
    assert 'method "awq". Its own library cannot run here' in said(capsys)[0]
