#!/bin/sh
# usage: old-kernel.sh FOLDER
# Unpacks Linux 5.10, from Debian 11 on the mirror that this system uses.
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$')
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bullseye main" >"$work/list"
printf 'Dir::Etc::SourceList "%s";\nDir::Etc::SourceParts "-";\n' "$work/list" >"$work/config"
APT_CONFIG=$work/config "$(dirname "$0")/../../tools/unpack.sh" amd64 "$1" linux-image-cloud-amd64
