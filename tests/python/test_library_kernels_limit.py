"""QLoRA in an unchanged script, under a real limit below the quantised model's size."""

import json
import os
import shutil
import sys

import transformers
from safetensors.torch import load_file, save_file
from support.limits import MIB, run_capped
from support.models import same_bits, seeded

LIMIT = 680 * MIB
LAYERS = 44
SCRIPT = """
import sys, peft, safetensors.torch, torch, transformers

def gradients(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])).train()
    ids = torch.arange(2)[None]
    model(ids, labels=ids).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if "lora_B" in name}

if __name__ == "__main__":
    safetensors.torch.save_file(gradients(sys.argv[1]), sys.argv[2])
"""


def write_model(folder):
    """One layer in INT8, over and over. Returns the size."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    seeded(lambda: transformers.LlamaForCausalLM(config)).save_pretrained(folder / "one")
    asked = transformers.BitsAndBytesConfig(load_in_8bit=True)
    one = transformers.LlamaForCausalLM.from_pretrained(folder / "one", quantization_config=asked)
    state, files = one.state_dict(), {}
    for layer in range(LAYERS):
        names = [name for name in state if ".0." in name or layer == 0]
        shard = {name.replace(".0.", f".{layer}."): state[name] for name in names}
        save_file(shard, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(shard, f"{layer}.safetensors")
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    one.config.num_hidden_layers = LAYERS
    one.config.save_pretrained(folder)
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def test_qlora_under_a_limit(tmp_path):
    folder, script, output = tmp_path / "model", tmp_path / "train.py", tmp_path / "output"
    script.write_text(SCRIPT)
    plain = {"__name__": "plain"}
    exec(SCRIPT, plain)
    try:
        assert write_model(folder) > LIMIT
        expected = plain["gradients"](folder)
        command = [sys.executable, "-m", "tensorweir.auto", script, folder, output]
        result = run_capped(LIMIT, command, [folder], os.environ | {"HF_HUB_OFFLINE": "1"})
    finally:
        shutil.rmtree(folder)
    assert result.returncode == 0, result.stderr
    assert result.bytes_written < 16 * MIB
    ours = load_file(output)
    assert len(ours) == len(expected) == LAYERS
    assert all(same_bits(ours[name], each) and each.any() for name, each in expected.items())
