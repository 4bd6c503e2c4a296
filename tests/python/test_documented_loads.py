"""The ways of loading on diffusers' and transformers' pages, after `load` and under `auto`.

diffusers: memory, speed-memory-optims, loading, automodel and custom_pipeline_overview.
transformers: models and fusion_mapping. test_script_calls.py has the single calls.
"""

import contextlib
import shutil

import diffusers
import peft
import pytest
import torch
import transformers
from support.architectures import ARCHITECTURES, HELIOS, IDS, T5, helios_call, helios_parts
from support.auto import loading
from support.llama_cpp import WHOLE
from support.models import same_bits, seeded, streamed_share

import tensorweir

Llama = transformers.LlamaForCausalLM
UNet = diffusers.UNet2DConditionModel
Pipeline = diffusers.DiffusionPipeline
CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("ignore")

OWN_PIPELINE = "import diffusers\nclass Own(diffusers.HeliosPipeline): pass\n"
OWN_MODEL = "import {0}\nclass Own({0}.{1}): pass\n"


def qwen2_vl():
    text = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2VLForConditionalGeneration(config)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    unet, llama = (seeded(ARCHITECTURES[name].build) for name in ("unet", "llama"))
    unet.save_pretrained(root / "unet")
    llama.save_pretrained(root / "llama")
    seeded(qwen2_vl).save_pretrained(root / "qwen")
    diffusers.HeliosPipeline(**helios_parts()).save_pretrained(root / "helios")
    # On some processors bitsandbytes needs rows of 64 values.
    wide = transformers.UMT5Config(**T5 | {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_heads": 2})
    parts = helios_parts() | {"text_encoder": transformers.UMT5EncoderModel(wide)}
    parts["transformer"] = diffusers.HeliosTransformer3DModel(**HELIOS | {"text_dim": 64})
    diffusers.HeliosPipeline(**parts).save_pretrained(root / "wide helios")
    (root / "own").mkdir()
    (root / "own/pipeline.py").write_text(OWN_PIPELINE)

    unet.register_to_config(auto_map={"AutoModel": "own.Own"})
    unet.save_pretrained(root / "own unet")
    (root / "own unet/own.py").write_text(OWN_MODEL.format("diffusers", UNet.__name__))
    shutil.copytree(root / "llama", root / "own llama")
    config = transformers.AutoConfig.from_pretrained(root / "llama")
    config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    config.save_pretrained(root / "own llama")
    (root / "own llama/own.py").write_text(OWN_MODEL.format("transformers", Llama.__name__))

    llama.name_or_path = str(root / "llama")
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(llama, lora).save_pretrained(root / "lora")
    return root


def video(pipe):
    call = helios_call() | {"num_inference_steps": 1, "output_type": "latent"}
    return pipe.transformer, pipe(**call).frames


def image(unet):
    return unet, ARCHITECTURES["unet"].run(unet)


def logits(model):
    return model, model(IDS).logits


def sharded_again(load, saved, scratch):
    unet = load(diffusers.AutoModel, saved, subfolder="unet")
    unet.save_pretrained(scratch / "shards", max_shard_size="50KB")
    return image(load(diffusers.AutoModel, scratch / "shards", dtype=torch.bfloat16))


def a_replaced_component(load, saved, _):
    part = load(diffusers.AutoModel, saved / "helios", subfolder="transformer")
    return video(load(Pipeline, saved / "helios", transformer=part))


def from_pipe(load, saved, _):
    return video(diffusers.HeliosPipeline.from_pipe(load(Pipeline, saved / "helios")))


def a_map_that_is_reset(load, saved, _):
    pipe = load(Pipeline, saved / "helios", device_map="cpu")
    pipe.reset_device_map()
    return video(pipe.to("cpu"))


def a_map_by_layer(load, saved, scratch):
    places = {"model": "cpu", "lm_head": "disk"}
    model = load(Llama, saved / "llama", device_map=places, offload_folder=scratch)
    assert model.hf_device_map
    return logits(model)


def groups_by_component(load, saved, scratch):
    # In fp32, a weight's address in the offload files would set the order of some sums.
    pipe = load(Pipeline, saved / "helios", dtype=torch.bfloat16)
    disk = {"offload_to_disk_path": str(scratch / "groups")}
    pipe.transformer.enable_group_offload(CPU, CPU, offload_type="leaf_level", **disk)
    pipe.vae.enable_group_offload(onload_device=CPU, offload_type="leaf_level")
    diffusers.hooks.apply_group_offloading(pipe.text_encoder, CPU, num_blocks_per_group=2)
    return video(pipe)


def a_quantised_pipeline(load, saved, _):
    asked = diffusers.PipelineQuantizationConfig(
        quant_backend="bitsandbytes_4bit",
        quant_kwargs={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        components_to_quantize=["text_encoder"],
    )
    return video(load(Pipeline, saved / "wide helios", quantization_config=asked).to("cpu"))


def a_custom_pipeline(load, saved, _):
    own = {"custom_pipeline": str(saved / "own"), "trust_remote_code": True}
    pipe = load(Pipeline, saved / "helios", **own)
    assert type(pipe).__name__ == "Own"
    return video(pipe)


def diffusers_remote_code(load, saved, _):
    unet = load(diffusers.AutoModel, saved / "own unet", trust_remote_code=True)
    assert type(unet).__name__ == "Own"
    return image(unet)


def transformers_remote_code(load, saved, _):
    model = load(transformers.AutoModelForCausalLM, saved / "own llama", trust_remote_code=True)
    assert type(model).__name__ == "Own"
    return logits(model)


def mismatched_sizes(load, saved, _):
    """As inpainting and InstructPix2Pix scripts change a layer, and then fill it."""
    asked = {"low_cpu_mem_usage": False, "ignore_mismatched_sizes": True}
    unet = load(UNet, saved / "unet", out_channels=5, dtype=torch.bfloat16, **asked)
    unet.conv_out.reset_parameters()
    return image(unet)


def another_head(load, saved, _):
    return logits(load(transformers.AutoModelForTokenClassification, saved / "llama"))


def an_adapter(load, saved, _):
    asked = {"adapter_kwargs": {"local_files_only": True}, "adapter_name": "mine"}
    model = load(transformers.AutoModelForCausalLM, saved / "lora", **asked)
    assert model.active_adapters() == ["mine"]
    return logits(model)


def fusion(load, saved, _):
    asked = {"fusion_config": {"patch_embeddings": True}}
    model = load(transformers.AutoModelForImageTextToText, saved / "qwen", **asked)
    patches = model.model.visual.patch_embed
    assert any(isinstance(each, torch.nn.Linear) for each in patches.modules())
    return model, patches(torch.randn(4, 96))


SCRIPTS = [
    *(sharded_again, a_replaced_component, from_pipe, a_map_that_is_reset, a_map_by_layer),
    *(groups_by_component, a_quantised_pipeline, a_custom_pipeline, diffusers_remote_code),
    *(transformers_remote_code, mismatched_sizes, another_head, an_adapter, fusion),
]


@pytest.mark.parametrize("script", SCRIPTS)
@torch.no_grad()
def test_a_documented_script(script, saved, tmp_path, monkeypatch, capsys):
    for package in (diffusers.utils.dynamic_modules_utils, transformers.dynamic_module_utils):
        monkeypatch.setattr(package, "HF_MODULES_CACHE", str(saved / "modules"))
    monkeypatch.syspath_prepend(saved / "modules")
    results = {}
    for door in ("plain", "load", "auto"):
        torch.manual_seed(0)
        (tmp_path / door).mkdir()
        with loading(door) as load:
            model, results[door] = script(load, saved, tmp_path / door)
        assert same_bits(results[door], results["plain"]), door
        assert door == "plain" or streamed_share(model) > 0.5, door
    assert "not streamed" not in capsys.readouterr().err


def test_parallel_loading(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(diffusers.models.modeling_utils, "HF_ENABLE_PARALLEL_LOADING", True)
    UNet.from_pretrained(saved / "unet").save_pretrained(tmp_path, max_shard_size="50KB")
    _, expected = image(UNet.from_pretrained(tmp_path))
    with loading("auto") as load:
        unet, ours = image(load(UNet, tmp_path))
    assert same_bits(ours, expected) and streamed_share(unet) > 0.5


def test_flashpack_is_not_streamed_and_says_so(saved, tmp_path, capsys):
    shutil.copy(saved / "unet/config.json", tmp_path)
    (tmp_path / "model.flashpack").write_bytes(bytes(2048))
    with pytest.raises(tensorweir.CheckpointError, match="leave out use_flashpack"):
        tensorweir.load(tmp_path, use_flashpack=True)
    with loading("auto") as load, contextlib.suppress(ImportError, ValueError):  # flashpack's
        load(UNet, tmp_path, use_flashpack=True)
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "not streamed" in each]
    assert "KiB as stored" in line and "leave out use_flashpack" in line


@pytest.mark.parametrize("door", ["load", "auto"])
def test_auto_says_that_a_gguf_file_is_dequantised(door, capsys):
    with loading(door) as load:
        load(transformers.AutoModelForCausalLM, WHOLE.parent, gguf_file=WHOLE.name)
    assert capsys.readouterr().err.count(f"{WHOLE.name} is dequantised") == (door == "auto")
