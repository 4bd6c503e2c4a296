"""A use of a slice reads that slice: experts in every form, and parts of other weights."""

import functools
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import experts as e
from support import quantised as q
from support.command import as_json
from support.limits import GIB, MIB, run_capped
from support.models import STREAMED, attached, is_streamed, same_bits, seeded
from torch import nn

import tensorweir

BF16, AUTO = torch.bfloat16, transformers.AutoModelForCausalLM
IMPLEMENTATIONS = ("grouped_mm", "batched_mm", "eager")
NO_SPILL = STREAMED | {"spill_dir": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind, dtype=BF16):
        folder = tmp_path_factory.mktemp(kind)
        seeded(lambda: e.language_model(kind, dtype)).save_pretrained(folder)
        return folder

    return save


def read_by(model, run):
    before = tensorweir.stats(model).bytes_read
    result = run(model)
    return result, tensorweir.stats(model).bytes_read - before


def check_reads(model, reference, bytes_an_element):
    """Other weights may be read too, and a read may take a page more at either end."""
    others = 2 * sum(w.nbytes for w in model.parameters() if is_streamed(w) and w.dim() < 3)
    for tokens in (e.PROMPT, [1], [2], [3]):
        ours, read = read_by(model, lambda each, tokens=tokens: e.logits(each, *tokens))
        assert same_bits(ours, e.logits(reference, *tokens))
        used = bytes_an_element * (e.TOKEN if len(tokens) == 1 else e.ALL)
        assert used / 2 < read < 1.3 * used + others


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("kind", "dtype"), [("Qwen3Moe", BF16), ("GraniteMoe", torch.float32), ("GptOss", BF16)]
)
def test_a_token_reads_its_experts_and_a_prompt_each_once(saved, kind, dtype, implementation):
    options = {"experts_implementation": implementation, "dtype": dtype}
    reference = AUTO.from_pretrained(saved(kind, dtype), **options)
    model = tensorweir.load(saved(kind, dtype), **options, **NO_SPILL)
    check_reads(model, reference, dtype.itemsize)
    with torch.inference_mode():
        ours, read = read_by(model, lambda each: e.logits(each, 4))
        assert same_bits(ours, e.logits(reference, 4)) and read < e.ALL / 2


def test_experts_in_mxfp4(tmp_path):
    reference = seeded(lambda: e.language_model("GptOss"))
    q.save_experts_in_mxfp4(reference, tmp_path)
    check_reads(tensorweir.load(tmp_path, **NO_SPILL), reference, 0.7)


def test_experts_in_gguf(tmp_path):
    file, config = e.write_gguf(tmp_path)
    plain = {"quantization_config": transformers.GgufConfig(dequantize=True), "use_kernels": False}
    reference = AUTO.from_pretrained(
        tmp_path, gguf_file=file.name, dtype=BF16, config=config, **plain
    )
    check_reads(tensorweir.load(file, dtype=BF16, config=config, **NO_SPILL), reference, 34 / 32)
    assert (
        0 < as_json("plan", file, "--host-budget", "2m", "--estimate")["read_per_token"] < e.ALL / 4
    )


@pytest.mark.parametrize(("name", "calls_to_learn"), [("experts", 0), ("specialists", 2)])
@torch.no_grad()
def test_modules_in_a_list(tmp_path, name, calls_to_learn):
    reference, model = attached(lambda: e.mixtures(name), tmp_path)
    for call, x in enumerate([torch.randn(64, e.WIDTH), *torch.randn(6, 1, e.WIDTH)]):
        ours, read = read_by(model, lambda each, x=x: each(x))
        assert same_bits(ours, reference(x))
        if call >= calls_to_learn:
            used = e.LAYERS * e.LISTED * (e.EXPERTS if len(x) > 1 else e.PER_TOKEN)
            assert read <= 1.05 * used


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_expert_that_gets_no_rows_is_not_read(tmp_path, mode):
    sizes = e.SIZES | {"num_local_experts": e.EXPERTS, "kv_channels": 16, "num_attention_heads": 4}
    seeded(lambda: AUTO.from_config(transformers.JetMoeConfig(**sizes))).save_pretrained(tmp_path)
    model, reference = tensorweir.load(tmp_path, **NO_SPILL), AUTO.from_pretrained(tmp_path)
    e.logits(model, 1)
    with mode():
        ours, read = read_by(model, lambda each: e.logits(each, 2))
        assert same_bits(ours, e.logits(reference, 2))
    assert 4 * e.TOKEN <= read < 4 * e.ALL / 4


def test_the_floor_is_one_expert(saved):
    folder = saved("Qwen3Moe")
    floor = tensorweir.plan(folder, device="cpu").floor
    assert floor < 2 * 2 * e.EXPERT
    model = tensorweir.load(folder, device="cpu", host_budget=floor, spill_dir=False)
    assert same_bits(e.logits(model, *e.PROMPT), e.logits(AUTO.from_pretrained(folder), *e.PROMPT))


def test_experts_in_use_are_kept_and_the_plan_and_stats_say_so(saved):
    folder, options = saved("GraniteMoe"), {"device": "cpu", "host_budget": e.ALL}
    plan, model = tensorweir.plan(folder, **options), tensorweir.load(folder, **options)
    assert plan.experts == 2 * e.ALL and "a token    reads" in plan.text
    assert plan.mapped + plan.streamed + plan.ram == plan.weights
    assert plan.read_per_token == pytest.approx(plan.read_per_pass / 16, abs=8)
    estimate = as_json("plan", folder, "--host-budget", str(e.ALL), "--estimate")
    assert estimate["read_per_token"] == pytest.approx(plan.read_per_token, rel=0.1)
    assert tensorweir.stats(model).hit_rate is None
    e.logits(model, *e.PROMPT)
    reads = [read_by(model, lambda each: e.logits(each, 7))[1] for _ in range(40)]
    stats = tensorweir.stats(model)
    assert reads[0] > 0 and sum(reads[6:]) == 0
    assert 0.6 < stats.hit_rate < 0.8 and stats.mapped + stats.window + stats.ram <= e.ALL


def test_edits_gradients_and_whole_reads_of_a_stack(saved, tmp_path):
    folder = saved("GraniteMoe", torch.float32)
    floor = tensorweir.plan(folder, device="cpu").floor
    results = []
    for model in (
        AUTO.from_pretrained(folder),
        tensorweir.load(folder, device="cpu", host_budget=4 * floor, spill_dir=tmp_path),
    ):
        first, last = (layer.block_sparse_moe.experts for layer in model.model.layers)
        model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
        with torch.no_grad():
            first.down_proj[::2] *= 3
            total = last.down_proj.sum()
        results.append([first.gate_up_proj.grad, total, e.logits(model, *e.PROMPT)])
    assert all(map(same_bits, *results))


class Parts(nn.Module):
    def __init__(self, shape, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.randn(shape)), use

    def forward(self, x):
        return self.use(self.weight, x)


INDICES = torch.tensor([[3, -1], [3, 9]])
STACK, MATRIX = (64, 128, 128), (8192, 128)


@pytest.mark.parametrize(
    ("shape", "use"),
    [
        (STACK, lambda w, x: x @ w[5, 8:40].T),
        (STACK, lambda w, x: x @ w[5:8]),
        (STACK, lambda w, x: x @ w[INDICES]),
        (STACK, lambda w, x: x @ w[8:].mT[INDICES]),
        (STACK, lambda w, x: x @ w.index_select(0, INDICES[1])),
        (STACK, lambda w, x: w.view(MATRIX)[130:140] + x[0]),
        (MATRIX, lambda w, x: x @ w[100:301].T),
        (MATRIX, lambda w, x: x @ w.narrow(0, 7, 9).T),
        (MATRIX, lambda w, x: x @ w[INDICES].mT),
    ],
)
@torch.no_grad()
def test_a_use_of_a_slice_reads_that_slice(tmp_path, shape, use):
    reference, model = attached(lambda: Parts(shape, use), tmp_path)
    x = torch.randn(4, 128)
    for _ in range(3):
        ours, read = read_by(model, lambda each: each(x))
        assert same_bits(ours, reference(x))
    assert 0 < read < model.weight.nbytes / 16


@torch.no_grad()
def test_a_wrong_index_is_refused_as_in_ram(tmp_path):
    _, model = attached(lambda: Parts(STACK, None), tmp_path)
    assert model.weight[torch.tensor([], dtype=torch.long)].shape == (0, 128, 128)
    with pytest.raises(IndexError):
        model.weight[torch.tensor([64])]


@pytest.mark.parametrize("shape", [STACK, MATRIX])
@torch.no_grad()
def test_a_weight_that_is_used_whole_after_all_is_kept_like_any_other(tmp_path, shape):
    def use(weight, x):
        return x @ weight.mT + weight[0].sum()

    options = {"host_mode": "auto", "host_budget": "40MiB"}
    reference, model = attached(
        lambda: nn.ModuleList(Parts(shape, use) for _ in range(12)), tmp_path, **options
    )
    x = torch.randn(4, 128)
    # Reads run ahead, across the end of a pass, so three passes are counted together.
    for _ in range(2):
        ours, read = read_by(model, lambda each: [layer(x) for layer in 3 * list(each)])
        assert all(map(same_bits, ours, 3 * [layer(x) for layer in reference]))
    assert read / 3 < 10 * model[0].weight.nbytes and tensorweir.stats(model).bytes_written == 0


@torch.no_grad()
def test_a_slice_of_columns_is_read_alone_once_it_is_reused(tmp_path, monkeypatch):
    whole = {f"{layer}.weight": torch.randn(512, 2048) / 23 for layer in range(12)}
    save_file(whole, tmp_path / "model.safetensors")
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False, device="meta") for _ in whole))
    model.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update({key: state[key][:, 512:1024] for key in state})
    )
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    tensorweir.attach(model, tmp_path, device="cpu", host_budget="24MiB", spill_dir=tmp_path / "to")
    x = torch.randn(4, 512)
    columns = [each[:, 512:1024].contiguous() for each in whole.values()]
    for _ in range(5):
        ours, read = read_by(model, lambda each: each(x))
        assert same_bits(ours, functools.reduce(nn.functional.linear, columns, x))
    assert read <= tensorweir.stats(model).bytes_written == sum(each.nbytes for each in columns)


if os.environ.get("TENSORWEIR_WHOLE_SWEEP"):

    @pytest.mark.parametrize(
        ("name", "limit", "target"), [("qwen", 900, 45), ("granite", 2048, 220)]
    )
    def test_the_targets_under_real_limits(name, limit, target, tmp_path, monkeypatch):
        monkeypatch.chdir(Path(__file__).parents[2])
        folder = tmp_path / name

        def run(size, module, *words):
            argv = [sys.executable, "-m", f"bench.{module}", *words]
            result = run_capped(size, argv, evict=[tmp_path], timeout=900)
            assert result.returncode == 0 and not result.oom_kills, result.stderr
            return result.stdout

        run(16 * GIB, "experts_files", name, folder)
        for implementation in IMPLEMENTATIONS:
            words = folder, implementation, "24", "Why is the sky blue?"
            theirs = json.loads(run(16 * GIB, "experts_worker", "transformers", *words))
            ours = json.loads(run(limit * MIB, "experts_worker", "tensorweir", *words))
            assert ours["digest"] == theirs["digest"] and ours["read"] <= target * MIB


def test_a_plan_counts_experts_that_are_named_one_by_one(tmp_path):
    sizes = {"vocab_size": 16, "d_model": 128, "d_ff": 512, "num_experts": 8, "num_layers": 2}
    config = transformers.SwitchTransformersConfig(**sizes, num_sparse_encoder_layers=1)
    model = transformers.SwitchTransformersEncoderModel(config)
    model.save_pretrained(tmp_path)
    experts = sum(each.nbytes for name, each in model.named_parameters() if ".expert_" in name)
    assert tensorweir.plan(tmp_path, **NO_SPILL).experts == experts > 0
