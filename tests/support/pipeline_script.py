"""A user's script, which knows nothing of tensorweir: FOLDER WAY DEVICE OUTPUT."""

import sys

import diffusers
import torch


def run(folder, way, device):
    """Returns the pipeline, and two videos."""
    options = {"dtype": {"default": torch.bfloat16, "vae": torch.float32}}
    if way in ("device_map", "balanced"):
        options["device_map"] = device if way == "device_map" else way
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    if way == "to":
        pipe.to(device)
    elif way == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif way == "sequential":
        pipe.enable_sequential_cpu_offload(device=device)
    elif way == "group":
        pipe.enable_group_offload(torch.device(device), offload_type="leaf_level", use_stream=True)
    call = {"prompt": "a paper boat", "max_sequence_length": 8, "guidance_scale": 1.0}
    call |= {"height": 16, "width": 16, "num_frames": 5, "num_inference_steps": 2}
    videos = [
        pipe(**call, generator=torch.Generator().manual_seed(0), output_type="pt").frames.cpu()
        for _ in range(2)
    ]
    return pipe, torch.stack(videos)


if __name__ == "__main__":
    torch.save(run(*sys.argv[1:4])[1], sys.argv[4])
