#!/bin/sh
# Installs the committed tree in a fresh environment outside the checkout, in each way that users
# do, and runs the main job there. The wheel and the source archive are left in dist/.
set -eu

checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$checkout" "$work/source"
cd "$work"

(cd source && tools/wheel.sh ../built)
"${PYTHON:-python3}" -m venv env
PATH=$work/env/bin:$PATH
export PYTHONDONTWRITEBYTECODE=
pip install -q 'pip>=25.1'
pip install -q --no-compile --group source/pyproject.toml:demo
python -m zipfile -l built/*-abi3-manylinux*.whl >contents
for file in libs/libjansson libs/libpcre2 licenses/jansson licenses/pcre2 _core.abi3.so py.typed \
    _core.pyi; do
    grep -q "$file" contents || { echo "The wheel lacks $file"; exit 1; }
done
cp source/examples/demo.py source/examples/stream.c .
rm -rf source

for package in built/*.whl built/*.tar.gz "git+file://$checkout"; do
    echo "== $package"
    pip install -q "$package"
    readelf -h env/bin/tensorweir >/dev/null # the command itself, and no script before it
    tensorweir limits
    python demo.py google/flan-t5-small | tee answer
    grep -q '^Answer: .' answer
    python -c 'import tensorweir as t; print(f"-I{t.get_include()}", t.get_library())' >flags
    cc stream.c @flags -o stream
    pip uninstall -q -y tensorweir
done
mkdir -p "$checkout/dist"
cp built/* "$checkout/dist"
