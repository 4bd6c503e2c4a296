import hashlib
import os

import pytest
from support.command import (
    HOSTILE,
    as_json,
    blocks,
    is_plain_text,
    tensorweir,
    write_pipeline,
    write_shard,
)


def test_summary_of_a_pipeline(tmp_path):
    transformer = {**blocks(12, "BF16"), "norm.weight": ("F32", [1024])}
    write_pipeline(tmp_path, {"transformer": transformer, "vae": blocks(2)})
    lines = [" ".join(line.split()) for line in tensorweir("inspect", tmp_path).stdout.split("\n")]
    assert lines[:5] == [
        "transformer: 24.0 MiB in 13 tensors",
        "dtype BF16: 24.0 MiB",
        "dtype F32: 4.00 KiB",
        "blocks blocks.*: 12 of 2.00 MiB, 24.0 MiB in all",
        "the rest 4.00 KiB",
    ]
    assert "total: 32.0 MiB in 15 tensors" in lines
    found = as_json("inspect", tmp_path, "--components", "vae")
    assert found["bytes"] == 8 << 20
    assert [(t["component"], t["name"], t["dtype"], t["shape"]) for t in found["tensors"]] == [
        ("vae", f"blocks.{i}.weight", "F32", [1024, 1024]) for i in range(2)
    ]


@pytest.mark.parametrize("command", ["inspect", "plan"])
def test_damaged_file_fails(tmp_path, command):
    file = tmp_path / "model.safetensors"
    write_shard(file, blocks(1))
    file.write_bytes(file.read_bytes()[:-1001])
    result = tensorweir(command, tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert str(file) in result.stderr
    assert "1001" in result.stderr


def test_names_stay_text(tmp_path):
    name = f"{HOSTILE}.0.weight"
    file = tmp_path / "a\x1b[2J.safetensors"
    write_shard(file, {name: ("F32", [1024, 1024])})
    for words in (["inspect", "--verify"], ["plan", "--host-budget", "1m"]):
        for form in ([], ["--json"]):
            result = tensorweir(*words, file, *form)
            assert "<script>" in result.stdout
            assert is_plain_text(result.stdout + result.stderr)
    assert as_json("inspect", file)["tensors"][0]["name"] == name


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def in_cache(folder, file, digest):
    blob = folder / "blobs" / digest
    blob.parent.mkdir()
    file.rename(blob)
    link = folder / "snapshots" / ("c" * 40) / "vae" / file.name
    link.parent.mkdir(parents=True)
    link.symlink_to(f"../../../blobs/{digest}")
    return link


def in_shared_store(folder, file, digest):
    link = in_cache(folder, file, digest)
    stored = (folder / "blobs" / digest).rename(folder / "blobs" / ("e" * 64))
    (folder / "blobs" / digest).symlink_to(stored)
    return link


def in_local_dir(folder, file, digest):
    record = folder / ".cache/huggingface/download/vae" / f"{file.name}.metadata"
    record.parent.mkdir(parents=True)
    record.write_bytes(f"{'c' * 40}\r\n{digest}\r\n1700000000.5\r\n".encode())
    (folder / "vae").mkdir()
    return file.rename(folder / "vae" / file.name)


@pytest.mark.parametrize("digest", [sha256, git_hash])
@pytest.mark.parametrize("place", [in_cache, in_shared_store, in_local_dir])
def test_verify_finds_one_flipped_bit(tmp_path, place, digest):
    file = tmp_path / "model.safetensors"
    write_shard(file, blocks(1), sparse=False)
    data = file.read_bytes()
    file = place(tmp_path, file, digest(data))
    result = tensorweir("inspect", "--verify", ".", cwd=file.parent)
    assert result.returncode == 0
    assert ": verified" in result.stderr

    damaged = data[:-1] + b"\0"
    file.write_bytes(damaged)
    assert tensorweir("inspect", file).returncode == 0
    result = tensorweir("inspect", "--verify", file)
    assert result.returncode == 1
    assert all(part in result.stderr for part in (str(file), digest(data), digest(damaged)))


def test_only_verify_needs_openssl(tmp_path):
    write_shard(tmp_path / "model.safetensors", blocks(1))
    for version in ("1.1", "3", "4"):
        (tmp_path / f"libcrypto.so.{version}").write_text("not a library")
    without = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert tensorweir("inspect", tmp_path, env=without).returncode == 0
    result = tensorweir("inspect", "--verify", tmp_path, env=without)
    assert result.returncode == 1
    assert "Install the package openssl" in result.stderr


def test_verify_does_not_vouch_without_a_hash(tmp_path):
    write_shard(tmp_path / "model.safetensors", blocks(1))
    result = tensorweir("inspect", "--verify", tmp_path)
    assert result.returncode == 0
    assert "model.safetensors: not verified" in result.stderr
