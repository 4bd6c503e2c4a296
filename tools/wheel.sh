#!/bin/sh
# usage: wheel.sh FOLDER
# Builds the source archive, and from it the portable wheel, and leaves both in FOLDER. The wheel
# holds jansson and PCRE2, and serves every Python from 3.11. It needs the compiler's glibc or a
# newer one. With GLIBC set, micromamba fetches conda-forge's compiler for that version.
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit(
    "The portable wheel is built with Python 3.11 or newer: set PYTHON to one")'
"${PYTHON:-python3}" -m venv "$work/env"
PATH=$work/env/bin:$PATH
pip install -q --no-compile build auditwheel patchelf

if [ -n "${GLIBC:-}" ]; then
    platform=linux-$(uname -m | sed s/x86_//)
    micromamba create -y -q -p "$work/compiler" -c conda-forge \
        "gcc_$platform=14" "sysroot_$platform=$GLIBC"
    CC=$work/compiler/bin/$(uname -m)-conda-linux-gnu-gcc
    # jansson and PCRE2 are still the system's.
    CFLAGS="-idirafter /usr/include"
    CMAKE_LIBRARY_PATH=/usr/lib/$(cc -print-multiarch)
    export CC CFLAGS CMAKE_LIBRARY_PATH
fi

{
    python -m build --outdir "$work/built" -C wheel.py-api=cp311 -C cmake.define.TW_PORTABLE=ON &&
        auditwheel repair "$work"/built/*.whl --wheel-dir "$work/repaired"
} >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }

mkdir -p "$1"
for file in "$work"/repaired/*.whl "$work"/built/*.tar.gz; do
    cp "$file" "$1"
    echo "$1/${file##*/}"
done
