"""Hub names, against a hub on the loopback interface."""

import json
import shutil
import threading
from types import SimpleNamespace

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import llama_cpp
from support.hub import GATE, TOKEN, Hub
from support.models import STREAMED, Toy, on_meta, same_bits, seeded
from support.quantised import write_gguf

import tensorweir

LLAMA = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
UNET = {"block_out_channels": (32,), "layers_per_block": 1, "down_block_types": ("DownBlock2D",)}


def llama(**more):
    config = transformers.LlamaConfig(**LLAMA, num_attention_heads=2, **more)
    return seeded(lambda: transformers.LlamaForCausalLM(config))


def toy(seed=0):
    return seeded(lambda: Toy(16, 2), seed).state_dict()


def publish_pytorch(folder, model, **saving):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    torch.save(tensors, folder / "pytorch_model.bin", **saving)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    files = ["main/model.safetensors", "main/model.fp16.safetensors", "v2/model.safetensors"]
    files += ["main/part/model.safetensors", "main/adapter.safetensors"]
    for seed, file in enumerate(files):
        (root / "a/toy" / file).parent.mkdir(parents=True, exist_ok=True)
        save_file(toy(seed), root / "a/toy" / file)
    torch.save(toy(9), root / "a/toy/main/pytorch_model.bin")
    shutil.copytree(root / "a/toy/main", root / "a/named/main")
    (root / "a/named/main/config.json").write_text(
        '{"transformers_weights": "adapter.safetensors"}'
    )
    llama().save_pretrained(root / "gated/llama/main", max_shard_size="1MB")
    publish_pytorch(root / "a/bin/main", llama())
    publish_pytorch(root / "a/tied/main", llama(tie_word_embeddings=True))
    publish_pytorch(root / "a/old/main", llama(), _use_new_zipfile_serialization=False)
    shutil.copytree(llama_cpp.FOLDER, root / "a/gguf/main/q")
    (root / "a/wordy/main").mkdir(parents=True)
    weights, tokens = {"w": torch.ones(1024, 1024).numpy()}, ["token"] * 15_000
    write_gguf(root / "a/wordy/main/a.gguf", weights, prepare=lambda w: w.add_token_list(tokens))
    unet = seeded(lambda: diffusers.UNet2DModel(**UNET, up_block_types=("UpBlock2D",)))
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    for options in ({}, {"variant": "fp16"}):
        pipeline.save_pretrained(root / "a/pipe/main", **options)
    save_file(toy(), root / "a/pipe/main/single.safetensors")
    shutil.copytree(root / "a/pipe", root / "gated/pipe")
    index = {"_class_name": "ModularPipeline", "_blocks_class_name": "SequentialPipelineBlocks"}
    spec = {"pretrained_model_name_or_path": "a/pipe", "subfolder": "unet", "variant": "fp16"}
    (root / "a/modular/main").mkdir(parents=True)
    (root / "a/modular/main/modular_model_index.json").write_text(
        json.dumps(index | {"unet": ["diffusers", "UNet2DModel", spec]})
    )
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    server = Hub(root)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    yield server
    server.shutdown()
    server.server_close()


def stream(name, **options):
    return dict(tensorweir.stream(name, **options))


def attach(name, **options):
    return tensorweir.attach(on_meta(lambda: Toy(16, 2)), name, **options, **STREAMED).state_dict()


def plan(name, **options):
    return tensorweir.plan(name, device="cpu", **options)


def load(name, cls=None, **options):
    return tensorweir.load(name, cls, **options, **STREAMED)


def load_llama(name):
    return load(name, transformers.LlamaForCausalLM)


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(same_bits(ours[k], theirs[k]) for k in ours)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        *((call, "gated/llama") for call in (stream, attach, plan, load, load_llama)),
        (plan, "gated/pipe"),
        (lambda name: load(name, diffusers.DDPMPipeline), "gated/pipe"),
        (lambda name: load(name, diffusers.UNet2DModel, subfolder="unet"), "gated/pipe"),
    ],
)
def test_a_gated_repository_gives_the_hubs_reason(call, name, hub):
    with pytest.raises(tensorweir.CheckpointError) as caught:
        call(name)
    for words in ("is gated", GATE[:-1], f"{hub.url}/{name}", "hf auth login"):
        assert words in str(caught.value)
    assert "Check the name" not in str(caught.value)


def test_a_token_opens_the_gate(hub):
    expected = llama().state_dict()
    assert plan("gated/llama", token=TOKEN).weights == sum(w.nbytes for w in expected.values())
    assert same(stream("gated/llama", token=TOKEN), expected)
    assert same(load("gated/llama", token=TOKEN).state_dict(), expected)


@pytest.mark.parametrize("call", [stream, plan, load])
@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("a/absent", {}, "no such repository.*Check the name; if it is private, log in"),
        ("a/bin", {"revision": "v9"}, "no such revision.*Invalid rev id: v9"),
        ("a/bin", {"local_files_only": True}, "cache lacks it.*local_files_only"),
    ],
)
def test_other_refusals(call, name, options, words, hub):
    with pytest.raises(tensorweir.CheckpointError, match=f"{name}: .*{words}"):
        call(name, **options)


@pytest.mark.parametrize("call", [stream, attach])
@pytest.mark.parametrize(
    ("options", "file", "seed"),
    [
        ({}, "model.safetensors", 0),
        ({"variant": "fp16"}, "model.fp16.safetensors", 1),
        ({"revision": "v2"}, "model.safetensors", 2),
        ({"subfolder": "part"}, "part/model.safetensors", 3),
    ],
)
def test_only_the_chosen_weights_are_fetched(call, options, file, seed, hub, tmp_path):
    assert same(call("a/toy", cache_dir=tmp_path / "own", **options), toy(seed))
    assert list(hub.sent) == [file]
    assert not (tmp_path / "cache").exists()
    hub.requests.clear()
    cached = call("a/toy", cache_dir=tmp_path / "own", local_files_only=True, **options)
    assert same(cached, toy(seed))
    assert not hub.requests


def test_a_choice_that_cannot_be_made_fetches_nothing(hub):
    for name, options, words in [
        ("a/pipe", {}, "pipeline.*subfolder="),
        ("a/toy", {"variant": "bf16"}, "no weights of the variant bf16"),
        ("a/toy", {"subfolder": "absent"}, "no weights in absent"),
        ("a/gguf", {"subfolder": "q"}, "several checkpoints.*gguf_file="),
        ("a/gguf", {"gguf_file": "absent.gguf"}, "no file absent.gguf"),
    ]:
        with pytest.raises(tensorweir.CheckpointError, match=words):
            stream(name, **options)
    assert not hub.sent


def test_pytorchs_files_stream(hub):
    assert same(stream("a/bin"), llama().state_dict())


def test_all_parts_of_a_gguf_file_are_fetched(hub):
    named = {"gguf_file": f"q/{llama_cpp.PARTS[2].name}"}
    assert plan("a/gguf", **named).weights == plan(llama_cpp.WHOLE).weights
    assert same(load("a/gguf", **named).state_dict(), load(llama_cpp.WHOLE).state_dict())
    assert same(stream("a/gguf", **named), stream(llama_cpp.WHOLE))
    assert sorted(hub.sent) == [f"q/{part.name}" for part in llama_cpp.PARTS]


def test_a_plan_of_a_gguf_file_fetches_its_long_header(hub):
    assert plan("a/wordy").weights == 4 << 20
    assert 15_000 * 13 < hub.sent["a.gguf"] < 2 * 15_000 * 13


@pytest.mark.parametrize("name", ["a/bin", "a/tied", "a/old"])
def test_a_plan_of_pytorchs_files_fetches_no_weights(name, hub, root):
    remote, local = plan(name, host_mode="stream"), plan(root / name / "main", host_mode="stream")
    assert (remote.weights, remote.floor) == (local.weights, local.floor)
    assert hub.sent["pytorch_model.bin"] < remote.weights / 10
    assert len(hub.requests) < 16


def test_a_plan_of_a_pipeline_reads_the_headers_of_one_variant(hub, root):
    assert plan("a/pipe", variant="fp16").weights == plan(root / "a/pipe/main").weights
    (file,) = [file for file in hub.sent if not file.endswith(".json")]
    assert file == "unet/diffusion_pytorch_model.fp16.safetensors"
    assert hub.sent[file] < (root / "a/pipe/main" / file).stat().st_size / 10


def test_a_stand_in_includes_the_repositories_that_it_names(hub, tmp_path):
    from tensorweir._loading.hub_headers import stand_in

    index = stand_in("a/modular", tmp_path / "scratch", {}) / "modular_model_index.json"
    spec = json.loads(index.read_text())["unet"][2]
    assert plan(spec.pop("pretrained_model_name_or_path"), **spec).weights == plan("a/pipe").weights


@pytest.mark.parametrize("how", ["offline mode", "local_files_only", "no network"])
def test_a_full_cache_needs_no_hub(how, hub, monkeypatch):
    expected = {name: plan(name).weights for name in ("a/pipe", "a/bin")}
    for name in expected:
        load(name)
    options = {"local_files_only": how == "local_files_only"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", how == "offline mode")
    if how == "no network":
        hub.shutdown()
        hub.server_close()
    hub.requests.clear()
    assert {name: plan(name, **options).weights for name in expected} == expected
    assert same(stream("a/bin", **options), llama().state_dict())
    assert not hub.requests


def test_offline_a_cache_without_the_weights_says_so(hub):
    plan("a/bin")
    for call in (plan, stream):
        with pytest.raises(tensorweir.CheckpointError, match=r"a/bin.*cache lacks it"):
            call("a/bin", local_files_only=True)


@pytest.mark.parametrize("call", [plan, stream])
def test_a_429_at_any_request_is_waited_out(call, hub, tmp_path):
    expected = call("a/toy")
    for number in range(len(hub.requests)):
        hub.requests.clear()
        hub.throttled = {number}
        got = call("a/toy", cache_dir=tmp_path / str(number))
        assert same(got, expected) if call is stream else got.weights == expected.weights
    hub.throttled = range(1000)
    with pytest.raises(tensorweir.CheckpointError, match="limits the rate"):
        call("a/toy", cache_dir=tmp_path / "never")


def test_the_weights_that_a_config_names_are_fetched(hub):
    assert same(stream("a/named"), toy(4))
