"""Real model classes on the GPU of the `gpu` fixture: whole, and loaded into half their size."""

import torch
import transformers
from support.models import same_bits, seeded

import tensorweir

BF16 = torch.bfloat16
VOCABULARY = 2048


def decoder(width, kind="Llama", **more):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=6,
        num_attention_heads=width // 64,
        num_key_value_heads=2,
        pad_token_id=0,
        **more,
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def t5_sizes(width):
    sizes = {"vocab_size": VOCABULARY, "d_model": width, "d_ff": 4 * width}
    return sizes | {"num_layers": 4, "num_heads": width // 64, "decoder_start_token_id": 0}


def wan_sizes(width):
    return {
        "num_attention_heads": width // 128,
        "ffn_dim": 4 * width,
        "num_layers": 6,
        "text_dim": width,
    }


def wan(width):
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(**wan_sizes(width))


def noise(model, *shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return values.to(model.device, model.dtype)


def generate(model, **more):
    output = model.generate(
        torch.tensor([[5, 9, 2, 77, 31, 9]], device=model.device),
        min_new_tokens=3,
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **more,
    )
    return torch.stack(output.logits)


def denoise(model):
    text = noise(model, 1, 8, model.config.text_dim)
    return model(noise(model, 1, 16, 1, 8, 8), torch.tensor([3], device=model.device), text).sample


def assert_same(ours, expected):
    assert expected.isfinite().all() and expected.float().std() > 0, "the reference shows nothing"
    assert ours.device == expected.device
    assert same_bits(ours, expected), f"they differ by up to {(ours - expected).abs().max()}"


def assert_agree(run, reference, model, passes=2, streams=True):
    """Also checks that the last pass copied weights, or with `streams=False` that it did not."""
    with torch.no_grad():
        expected = run(reference)
        for _ in range(passes):
            before = tensorweir.stats(model).bytes_copied
            assert_same(run(model), expected)
    assert (tensorweir.stats(model).bytes_copied > before) == streams


class Checkpoint:
    """A seeded model in `folder`, and the ways to put it on a GPU."""

    def __init__(self, build, stored, folder):
        model = seeded(build).to(stored)
        model.save_pretrained(folder)
        self.cls, self.folder = type(model), folder
        self.count = sum(each.numel() for each in model.parameters())

    def on_host(self, dtype=BF16):
        return self.cls.from_pretrained(self.folder, dtype=dtype)

    def load(self, dtype=BF16, **options):
        defaults = {"device": "cuda", "device_budget": self.count * dtype.itemsize // 2}
        return tensorweir.load(self.folder, self.cls, dtype=dtype, **(defaults | options))

    def pair(self, gpu, dtype=BF16, **options):
        return self.on_host(dtype).to(gpu.device), self.load(dtype, **options)
