"""The manual's examples run, and its links lead somewhere.

A page's `python` blocks run in order and share their names. Its `sh` blocks run in bash. Both find
tiny models under the paths that the manual uses. A comment on the line before a block changes that:

    <!-- not run: REASON -->
    <!-- on the simulated GPU -->

`console` blocks are transcripts. With TENSORWEIR_WHOLE_SWEEP, each command runs under the README's
limit, and must print the quoted lines. Numbers may differ, and `...` stands for anything.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import diffusers
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support.adapting import with_peft, write_lora
from support.architectures import ARCHITECTURES, DECODER, helios_parts, wan
from support.limits import GIB, MIB, run_capped
from support.simulated import SimulatedGpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


class Block(NamedTuple):
    line: int
    note: str
    code: str


def blocks(page, language):
    text = page.read_text()
    return [
        Block(text.count("\n", 0, found.start(3)), found[1] or "", found[3])
        for found in FENCE.finditer(text)
        if found[2] == language and not (found[1] or "").startswith("not run: ")
    ]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    parts = helios_parts()
    diffusers.HeliosPipeline(**parts).save_pretrained(folder / "pipeline")
    for seed, name in enumerate(["fast", "style"]):
        write_lora(folder / f"{name}.safetensors", parts["transformer"], seed)

    # bitsandbytes packs 64 values at a time.
    config = transformers.LlamaConfig(**DECODER | {"hidden_size": 64, "intermediate_size": 128})
    llama = transformers.LlamaForCausalLM(config)
    llama.save_pretrained(folder / "model")
    config.save_pretrained(folder / "model-fp8")
    fp8 = {name: each.to(torch.float8_e4m3fn) for name, each in llama.state_dict().items()}
    save_file(fp8, folder / "model-fp8/model.safetensors")
    with_peft(llama, ["q_proj", "v_proj"]).save_pretrained(folder / "adapter")
    ARCHITECTURES["mixtral"].build().save_pretrained(folder / "mixtral")

    wan().save_pretrained(folder / "wan")
    weights = load_file(folder / "wan/diffusion_pytorch_model.safetensors")
    save_file(weights, folder / "wan.safetensors")
    net = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024))
    save_file(net.state_dict(), folder / "net.safetensors")

    (folder / "script.py").write_text("print('done')\n")
    (folder / "job.sh").write_text("python script.py\n")
    (mapping,) = blocks(ROOT / "docs/converting.md", "json")
    (folder / "mapping.json").write_text(mapping.code)
    return folder


@pytest.fixture
def among_models(models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "work"))


@pages_with("python")
def test_python_examples(page, among_models, monkeypatch):
    # Or models this small would become ordinary parameters.
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")
    examples, names = blocks(page, "python"), {}
    needs_gpu = any(block.note == "on the simulated GPU" for block in examples)
    with SimulatedGpu() if needs_gpu else contextlib.nullcontext():
        for block in examples:
            exec(compile("\n" * block.line + block.code, page, "exec"), names)
        names.clear()


@pages_with("sh")
def test_shell_examples(page, among_models):
    for block in blocks(page, "sh"):
        # Handing `plan` to the package would import the frameworks again.
        package = {} if "--auto" in block.code else {"TENSORWEIR_PYTHON": ""}
        environment = os.environ | {"PATH": PATH} | package
        result = run_capped(4 * GIB, ["bash", "-exc", block.code], env=environment)
        assert result.returncode == 0, f"{page.name}:{block.line}\n{result.stderr}"


def pattern_of(quoted):
    pieces = [re.split(r"\d+(?:\.\d+)?", piece) for piece in quoted.split("...")]
    return ".*".join(r"[\d.]+".join(map(re.escape, piece)) for piece in pieces)


if os.environ.get("TENSORWEIR_WHOLE_SWEEP"):

    @pages_with("console")
    def test_transcripts(page, monkeypatch):
        monkeypatch.chdir(ROOT)
        model = snapshot_download("google/flan-t5-base", allow_patterns="*.safetensors")
        for block in blocks(page, "console"):
            command, *quoted = block.code.removeprefix("$ ").splitlines()
            environment = os.environ | {"PATH": PATH}
            result = run_capped(750 * MIB, ["bash", "-c", command], [model], environment)
            printed = result.stdout + result.stderr
            assert result.returncode == (137 if "killed" in block.code else 0), printed
            missing = [line for line in quoted if not re.search(pattern_of(line), printed)]
            assert missing == [], printed


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_no_block_escapes_by_its_language():
    languages = {found[2] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert languages <= {"python", "sh", "console", "json"}


def test_make_targets_exist():
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("tests/*/*.mk")])
    targets = " ".join(re.findall(r"^([a-z][a-z0-9 -]*):", rules, re.MULTILINE)).split()
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(r"(?:`|^)make ([a-z0-9-]+)(?=`|  | [A-Z])", text, re.MULTILINE)
    assert set(named) - set(targets) == set()


def test_the_code_cites_pages_that_exist():
    sources = [
        path
        for folder in ("bench", "cli", "include", "python", "scenarios", "src", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".py", ".pxi", ".md")
    ]
    stale = [
        (str(path.relative_to(ROOT)), cited)
        for path in sources
        for cited in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())
        if not (ROOT / cited).exists()
    ]
    assert stale == []
