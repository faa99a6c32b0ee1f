#!/usr/bin/env bash
# `make package-check`: installs the committed tree as an sdist, as a wheel built from that, and from its git URL,
# each in a clean environment outside the checkout, and runs the tests under the oldest and the newest torch.
#
# It takes about an hour on two cores, and needs uv, which fetches each Python. CPU_TORCH is the arguments that install
# a torch without Triton.
set -euo pipefail
CPU_TORCH=${CPU_TORCH:-"torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"}
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
status=0  # failed tests on one torch do not stop those on the next

install() {
  uv pip install -q --python env "$@"
}

# Takes the version of Python, and then what to install.
fresh_environment() {
  uv venv -q --clear --python "$1" env
  install numpy pip "${@:2}"
}

use_as_a_newcomer() {
  install --no-cache "$1"
  awk '/^```/ { code = /python/; next } code' source/README.md | env/bin/python -
  env/bin/python -m dropout_ext check
  env/bin/python -m dropout_ext bench --op dropout --shape 512x512
}

# The tests are copied away from the sources, so that they import the installed package.
test_package() {
  use_as_a_newcomer "$1"
  install pytest pytest-xdist hypothesis pybind11 matplotlib scikit-learn torchmetrics
  (cd suite && OMP_WAIT_POLICY=passive ../env/bin/pytest -q --tb=short -n 2 --dist loadfile \
    --ignore tests/native/test_sanitizers.py) || status=1
}

git clone -q "$repository" source
mkdir suite
cp -r source/{tests,docs,examples,benchmarks,README.md,CHANGELOG.md,pyproject.toml} suite
fresh_environment 3.11 build
env/bin/python -m build --outdir dist source

echo "== without a compiler"
if CXX=no-such-compiler env/bin/pip wheel --no-deps --no-cache-dir dist/*.tar.gz >refusal.txt 2>&1; then exit 1; fi
grep "needs a C++17 compiler" refusal.txt

read -ra cpu_torch <<<"$CPU_TORCH"
echo "== the sdist, without nvcc"
fresh_environment 3.11 "${cpu_torch[@]}"
NVCC="" use_as_a_newcomer dist/*.tar.gz

echo "== the git URL"
fresh_environment 3.11 "${cpu_torch[@]}"
use_as_a_newcomer "git+file://$repository"

echo "== the wheel on CPU-only torch"
fresh_environment 3.11 "${cpu_torch[@]}"
test_package dist/*.whl

for version in 2.11 2.14; do
  echo "== the wheel on torch $version"
  fresh_environment 3.11 "torch==$version.*"
  test_package dist/*.whl
done

echo "== the sdist on Python 3.13 and the newest torch"
fresh_environment 3.13 torch
test_package dist/*.tar.gz
exit "$status"
