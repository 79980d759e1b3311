#!/usr/bin/env bash
# Cross-compiles opweld for Linux on aarch64, and runs pytest on it under qemu-user: scripts/arm.sh DIRECTORY [ARG ...]
# It needs Debian's g++-aarch64-linux-gnu and qemu-user-static, and micromamba, which fetches Python for Arm.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(realpath -m "$1")
shift
root=$work/root site=$work/site

version=$(cat .python-version)
if [ ! -e "$root/usr/bin/python3" ]; then
  micromamba create --yes --quiet --prefix "$root/usr" --platform linux-aarch64 --channel conda-forge \
    "python=$version" libgomp libstdcxx
  ln -s /usr/aarch64-linux-gnu/lib "$root/lib" # the C library that the cross-compiler links
fi

# ONNX Runtime, the tests' oracle, crashes on a /proc/cpuinfo that describes another architecture. qemu looks here first.
mkdir -p "$root/proc"
for ((core = 0; core < $(nproc --all); core++)); do
  printf 'processor\t: %d\nFeatures\t: fp asimd fphp asimdhp asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\n' $core
  printf 'CPU variant\t: 0x0\nCPU part\t: 0xd0c\nCPU revision\t: 3\n\n'
done >"$root/proc/cpuinfo"

# Tests that start Python again get this script as sys.executable.
cat >"$work/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" QEMU_SET_ENV=LD_LIBRARY_PATH="$root/usr/lib"
PYTHONPATH="$site\${PYTHONPATH:+:\$PYTHONPATH}" exec qemu-aarch64-static -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
chmod +x "$work/python"

rm -rf "$site" "$work/wheels"
python scripts/wheels.py "$work/wheels" --pure
for package in native plugins/*/; do
  [ -e "$package/CMakeLists.txt" ] || continue
  build=$work/build/$(basename "$package")
  _PYTHON_HOST_PLATFORM=linux-aarch64 \
    CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ \
    CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DOPWELD_ONEDNN=OFF
      -DPYTHON_MODULE_EXTENSION=.cpython-${version/./}-aarch64-linux-gnu.so -DPYTHON_MODULE_DEBUG_POSTFIX=
      -DCMAKE_STRIP=$(command -v aarch64-linux-gnu-strip) -DPython_INCLUDE_DIR=$root/usr/include/python$version" \
    python -m pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir="$build" --wheel-dir "$work/wheels" "./$package"
done
platforms=(--platform={linux,manylinux2014,manylinux_2_{26,27,28,34}}_aarch64)
python -m pip install --quiet --target "$site" --only-binary=:all: --python-version "$version" "${platforms[@]}" \
  "$work"/wheels/*.whl hypothesis numba onnxruntime pillow pytest
exec "$work/python" -m pytest "$@"
