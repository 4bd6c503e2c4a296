"""Adapters and INT8 checkpoints for tests, and the steps that run under a real limit.

python -m support.adapting toy|video FOLDER
"""

import json
import sys
from pathlib import Path

import diffusers
import peft
import torch
from safetensors.torch import load_file, save_file
from support import jobs, ranks_job
from support.architectures import run_wan
from support.models import on_meta
from support.toy_job import counter

import tensorweir

ATTENTION_AND_FFN = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")


def linear_layers(model):
    return {name: each for name, each in model.named_modules() if name.endswith(ATTENTION_AND_FFN)}


def write_lora(path, model, seed, rank=4, scale=0.1):
    """An adapter for a video transformer, as diffusers saves them."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in linear_layers(model).items():
        shapes = {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}
        for part, shape in shapes.items():
            values = torch.randn(shape, generator=generator) * scale
            tensors[f"transformer.{name}.lora_{part}.weight"] = values
    save_file(tensors, path)
    return path


def int8_layer(name, codes, scale):
    """A layer's tensors in ComfyUI's layout."""
    marker = torch.tensor(list(json.dumps({"format": "int8_tensorwise"}).encode()))
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": marker.to(torch.uint8)}
    return {f"{name}.{key}": tensor for key, tensor in parts.items()}


def with_peft(model, targets, seed=1, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def toy_steps(model):
    """Yields a name and a result after each step."""
    x = torch.linspace(-1, 1, 2 * ranks_job.WIDTH).view(2, -1)
    adapted = with_peft(model, r"blocks\.\d+")
    adapted(x).square().sum().backward()
    yield "gradients", torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    with torch.no_grad():
        for block in model.blocks:
            block.compile(backend="eager", fullgraph=True)
        yield "compiled", adapted(x)
        for block in model.blocks:
            block._compiled_call_impl = None
        adapted.merge_adapter()
        yield "merged", adapted(x)
        adapted.unmerge_adapter()
        yield "unmerged", adapted(x)
        adapted.unload()
        for block in model.blocks:
            block.weight.mul_(0.5)
        yield "edited", model(x)


def run_toy(folder):
    x = torch.linspace(-1, 1, 2 * ranks_job.WIDTH).view(2, -1)
    jobs.wait_for_limit(folder, "toy")
    model = tensorweir.attach(on_meta(ranks_job.build), folder / "toy.safetensors", device="cpu")
    before = counter("io", "write_bytes")
    save_file(model.state_dict(), folder / "saved.safetensors")
    results = {"written by saving": counter("io", "write_bytes") - before}
    for name, result in toy_steps(model):
        results[name] = jobs.digest(result)
        results[f"spilled when {name}"] = tensorweir.stats(model).bytes_written
    # The edited model's spill files fill the room by now, and must give way to a second model.
    model = tensorweir.attach(on_meta(ranks_job.build), folder / "toy.safetensors", device="cpu")
    saved = load_file(folder / "saved.safetensors")
    model.load_state_dict({name: saved[reversed_name(name)] for name in saved})
    with torch.no_grad():
        results["loaded"] = jobs.digest(model(x))
    return results


def reversed_name(name):
    _, index, kind = name.split(".")
    return f"blocks.{ranks_job.DEPTH - 1 - int(index)}.{kind}"


def with_lora_file(model, path):
    model.load_lora_adapter(str(path.parent), weight_name=path.name, prefix="transformer")
    return model


def video_steps(model):
    yield run_wan(model)
    model.fuse_lora()
    model.unload_lora()
    model.fuse_qkv_projections()
    yield run_wan(model)


def run_video(folder):
    cls = diffusers.WanTransformer3DModel
    model = tensorweir.load(
        folder / "int8", cls, dtype=torch.float16, device="cpu", spill_dir=False
    )
    with_lora_file(model, folder / "lora.safetensors")
    with torch.no_grad():
        digests = [jobs.digest(result) for result in video_steps(model)]
    return {"digests": digests} | vars(tensorweir.stats(model))


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    jobs.report(folder, job, {"toy": run_toy, "video": run_video}[job](folder))
