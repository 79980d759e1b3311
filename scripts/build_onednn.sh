#!/bin/bash
# Builds the oneDNN that the published wheels bundle: bash scripts/build_onednn.sh PREFIX
#
# It runs in the manylinux container, whose compiler links the newer parts of libstdc++ statically. Prebuilt releases
# need a GPU runtime (PyPI) or a newer libstdc++ than manylinux_2_28 provides (conda-forge).
set -euo pipefail

prefix=${1:?expected the installation prefix as the first argument}
commit=c531fe1a5cd631b7f60277cdf6675c588cadbc28 # v3.13.4; run `tox -e conda-onednn` with a new release first
source_directory=$(mktemp -d)

git -C "$source_directory" init --quiet
git -C "$source_directory" fetch --depth 1 https://github.com/uxlfoundation/oneDNN "$commit"
git -C "$source_directory" checkout --quiet FETCH_HEAD
cmake -S "$source_directory" -B "$source_directory/build" \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib \
  -DONEDNN_CPU_RUNTIME=OMP -DONEDNN_GPU_RUNTIME=NONE -DONEDNN_BUILD_TESTS=OFF -DONEDNN_BUILD_EXAMPLES=OFF
cmake --build "$source_directory/build" --parallel "$(nproc)"
cmake --install "$source_directory/build" --strip
