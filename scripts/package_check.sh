#!/usr/bin/env bash
# `make package-check`: installs the committed tree in three clean environments outside the checkout, each from another
# kind of package, and runs the README and the tests in each.
#
# It takes about an hour on two cores. It needs uv, and micromamba for conda-forge's CPU-only torch.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
status=0  # failed tests in one environment do not stop those in the next
test_tools=(pytest pytest-xdist hypothesis pybind11 matplotlib scikit-learn torchmetrics)

install() {
  uv pip install -q --python env/bin/python "$@"
}

# The tests are copied away from the Python sources, so that they import the installed package.
try_package() {
  awk '/^```/ { code = /python/; next } code' source/README.md | env/bin/python -
  env/bin/python -m dropout_ext check
  env/bin/python -m dropout_ext bench --op dropout --shape 512x512
  install "${test_tools[@]}"
  (cd suite && OMP_WAIT_POLICY=passive "$work/env/bin/python" -m pytest -q --tb=short --show-capture=no -n 2 \
    --dist loadfile --no-loadscope-reorder --ignore tests/native/test_sanitizers.py) || status=1
  rm -rf env
}

git clone -q "$repository" source
mkdir suite
cp -r source/{tests,csrc,docs,examples,benchmarks,scripts,README.md,CHANGELOG.md,pyproject.toml} suite

echo "== the wheel, built from the sdist, on Python 3.15 and the newest of everything"
uv venv -q --python 3.15 env
install pip numpy build
env/bin/python -m build --outdir dist source >build.txt
if CXX=no-such-compiler env/bin/pip wheel --no-deps --no-cache-dir dist/*.tar.gz >refusal.txt 2>&1; then exit 1; fi
grep "needs a C++17 compiler" refusal.txt
install dist/*.whl
try_package

echo "== the git URL, on the GPU machine's versions"
uv venv -q --python 3.12 env
install pip -r source/scripts/gpu_machine.txt
env/bin/pip install -q --no-cache-dir --ignore-requires-python --no-deps "git+file://$repository"
try_package

echo "== the sdist, without nvcc, on a CPU-only torch"
micromamba create -q -y -p ./env -c conda-forge "pytorch-cpu>=2.11" numpy pip  # on a Python for which it is built
NVCC="" env/bin/pip install -q --no-cache-dir --ignore-requires-python dist/*.tar.gz
try_package
exit "$status"
