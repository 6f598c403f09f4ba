#!/usr/bin/env bash
# For `make gpu`: installs JAX for CUDA, runs the tests that matter on a GPU and the timings beside
# the CPU, and writes one report.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! cards=$(nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader 2>&1); then
  echo "make gpu needs an NVIDIA GPU and its driver, and nvidia-smi finds none. Nothing was installed." >&2
  exit 1
fi

venv=.venv-gpu
report=out/gpu.md
"${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install --quiet --editable '.[dev]' 'jax[cuda12]'
$venv/bin/python -c 'import jax; jax.devices("gpu")'

# The CPU stays available for the comparisons, and other processes need some of the card's memory.
export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false
mkdir -p out
status=0
{
  printf '# rolling_regret on a GPU\n\n%s\n\n## Tests\n\n```\n' "$cards"
  $venv/bin/python -m pytest -q -m "not exhaustive" --tb=short tests/test_hardware.py \
    tests/test_domains.py tests/optimizers tests/regret tests/adversary tests/scan/test_pure.py \
    tests/scan/test_run.py 2>&1 || status=1
  printf '```\n\n## Times\n\n'
  $venv/bin/python -m benchmarks.accelerator 2>&1 || status=1
  exit $status
} | tee $report || status=1
echo "Report: $report"
exit $status
