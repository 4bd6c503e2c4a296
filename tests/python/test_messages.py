"""The start-up line, where messages go, and the names of errors."""

import logging
import re

import pytest
from diffusers import AutoencoderTiny
from support.messages import warnings_logged
from support.models import Toy, attached

import tensorweir
from tensorweir import _errors


@pytest.mark.parametrize("mode", ["auto", "stream"])
@pytest.mark.parametrize("width", [200, 1000])
def test_the_start_up_lines_sizes_add_up(width, mode, tmp_path, capsys):
    budget = 40 * width * width
    attached(lambda: Toy(width, 24), tmp_path, host_mode=mode, host_budget=budget + (2 << 20))
    (line,) = capsys.readouterr().err.splitlines()
    memory = re.search(r"take up to (.*)\. The limit", line)[1]
    total, *parts = (int(each.replace(",", "")) for each in re.findall(r"\d[\d,]*", memory))
    assert total == sum(parts) and len(set(re.findall(r"[KM]iB", memory))) == 1
    assert "Each pass reads" in line and "/" not in line


def test_a_program_routes_or_silences_messages(tmp_path, capsys, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setattr(logging.root, "handlers", [logging.FileHandler(log)])
    attached(Toy, tmp_path)
    logging.root.handlers.pop().close()
    assert log.read_text().startswith("tensorweir: streaming")
    logging.getLogger("tensorweir").setLevel(logging.WARNING)
    attached(Toy, tmp_path)
    assert capsys.readouterr().err == ""


def test_a_misspelt_option_is_named(tmp_path):
    AutoencoderTiny().save_pretrained(tmp_path)
    with warnings_logged("'host_buget' is not an option .* mean 'host_budget'") as texts:
        tensorweir.load(tmp_path, device="cpu", host_buget="1g", cache_dir=tmp_path)
    assert len(texts) == 1


def test_every_error_is_exported():
    kinds = [each for each in vars(_errors).values() if isinstance(each, type)]
    assert len(kinds) == 5
    for kind in kinds:
        assert getattr(tensorweir, kind.__name__) is kind and kind.__name__ in tensorweir.__all__
        assert kind.__module__ == "tensorweir"
