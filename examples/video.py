"""Makes a video with a diffusers pipeline that need not fit in memory.

python examples/video.py BestWishYsh/Helios-Distilled "a paper boat in the rain" boat.gif

That model is a download of 80 GB. `tensorweir plan MODEL` gives the size of another.
"""

import argparse

import torch
from diffusers.utils import export_to_gif

import tensorweir

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("prompt")
parser.add_argument("gif")
parser.add_argument("--height", type=int, default=384)
parser.add_argument("--width", type=int, default=640)
parser.add_argument("--frames", type=int, default=33)
arguments = parser.parse_args()

dtype = {"default": torch.bfloat16, "vae": torch.float32}
pipe = tensorweir.load(arguments.model, dtype=dtype)
video = pipe(
    prompt=arguments.prompt,
    height=arguments.height,
    width=arguments.width,
    num_frames=arguments.frames,
    output_type="pil",
)
export_to_gif(video.frames[0], arguments.gif)
print(tensorweir.stats(pipe))
