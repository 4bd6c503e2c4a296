"""What `cmake --install` gives is enough, wherever it is moved. So is the Python package."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.command import blocks, write_shard

import tensorweir

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/stream.c"


def output(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    settings = ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_INSTALL_LIBDIR=lib"]
    output("cmake", "-S", ROOT, "-B", folder / "build", "-G", "Ninja", *settings)
    output("cmake", "--build", folder / "build")
    output("cmake", "--install", folder / "build", "--prefix", folder / "first")
    shutil.rmtree(folder / "build")
    return (folder / "first").rename(folder / "moved")


def check_streams(program, folder, **options):
    write_shard(folder / "model.safetensors", blocks(3), sparse=False)
    assert "12.0 MiB" in output(program, folder / "model.safetensors", **options)


@pytest.mark.parametrize("static", [False, True])
def test_example_builds_with_pkg_config(prefix, tmp_path, static):
    search = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    asked = ["--cflags", "--libs", *(["--static"] if static else [])]
    flags = output("pkg-config", *asked, "tensorweir", env=search).split()
    strict = ["-std=c11", "-Wall", "-Wextra", "-Werror", *(["-static"] if static else [])]
    output("cc", *strict, EXAMPLE, "-o", tmp_path / "stream", *flags)
    libraries = {} if static else {"LD_LIBRARY_PATH": str(prefix / "lib")}
    check_streams(tmp_path / "stream", tmp_path, env=libraries)


def test_example_builds_with_cmake(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(user C)
        find_package(tensorweir 0.1 REQUIRED)
        foreach(kind tensorweir static)
          add_executable(with_${{kind}} {EXAMPLE})
          target_link_libraries(with_${{kind}} tensorweir::${{kind}})
        endforeach()""")
    output("cmake", ".", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    output("cmake", "--build", tmp_path)
    check_streams(tmp_path / "with_tensorweir", tmp_path)
    check_streams(tmp_path / "with_static", tmp_path)


def test_the_header_is_clean_as_cpp(prefix, tmp_path):
    (tmp_path / "user.cpp").write_text(
        """#include <tensorweir.h>
        #include <cstdio>
        constexpr tw_options options = TW_INIT(tw_options);
        static_assert(options.size == sizeof options && !options.host_budget, "");
        tw_limits limits TW_INIT(tw_limits);
        int main() { std::puts(tw_version()); }
        """
    )
    strict = ["-std=c++17", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{prefix}/include"]
    library = [prefix / "lib/libtensorweir.so", f"-Wl,-rpath,{prefix}/lib"]
    for compiler in ("g++", "clang++"):
        output(compiler, *strict, "user.cpp", *library, "-o", "user", cwd=tmp_path)
        assert output(tmp_path / "user") == f"{tensorweir.__version__}\n"


def test_example_builds_with_the_python_package(tmp_path):
    library = Path(tensorweir.get_library())
    flags = [f"-I{tensorweir.get_include()}", library, f"-Wl,-rpath,{library.parent}"]
    output("cc", EXAMPLE, *flags, "-o", tmp_path / "stream")
    check_streams(tmp_path / "stream", tmp_path, env={})


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the wheel needs Python 3.11's stable ABI")
def test_the_binding_keeps_to_the_stable_abi(tmp_path):
    """Only `make wheel` builds for it."""
    source = tmp_path / "_core.c"
    headers = [f"-I{ROOT}/include", f"-I{sysconfig.get_path('include')}"]
    flags = [
        "-fsyntax-only",
        "-Werror=implicit-function-declaration",
        "-DPy_LIMITED_API=0x030b0000",
    ]
    output(sys.executable, "-m", "cython", "-3", ROOT / "python/binding/_core.pyx", "-o", source)
    output("cc", *flags, *headers, source)


def test_exactly_the_header_is_exported(prefix):
    header = (prefix / "include/tensorweir.h").read_text()
    declared = set(re.findall(r"^TW_API[^(;]*\b(tw_\w+)\(", header, re.MULTILINE))
    defined = ["nm", "--defined-only", "--extern-only", "--format=just-symbols"]
    assert set(output(*defined, "--dynamic", prefix / "lib/libtensorweir.so").split()) == declared
    archived = output(*defined, prefix / "lib/libtensorweir.a").split()
    assert declared <= set(archived)
    assert [name for name in archived if not name.startswith("tw_")] == []


def test_command_and_manual(prefix):
    assert output(prefix / "bin/tensorweir", "--version", env={}).startswith("tensorweir 0.")
    assert (prefix / "share/man/man1/tensorweir.1").read_text().startswith(".TH TENSORWEIR 1")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("in", "inspect"), ("plan --d", "--dtype --device-budget"), ("plan --dtype b", "bf16")],
)
def test_completion(prefix, typed, offered):
    script = """
        source "$0/share/bash-completion/completions/tensorweir"
        COMP_WORDS=("$0/bin/tensorweir" "$@") COMP_CWORD=$#
        _tensorweir "${COMP_WORDS[0]}" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo -n "${COMPREPLY[*]}"
    """
    assert output("bash", "-c", script, prefix, *typed.split()) == offered
