#!/bin/sh
# Runs the tests and the benchmarks on an NVIDIA GPU, from the root of a checkout.
#
#   benchmarks/gpu.sh FASHION_MNIST_DIR CIFAR10_DIR FLOWERS_DIR
set -eu
if [ $# -ne 3 ]; then
    echo "usage: $0 FASHION_MNIST_DIR CIFAR10_DIR FLOWERS_DIR" >&2
    exit 2
fi
fashion_mnist=$1 cifar10=$2 flowers=$3

# JAX and PyTorch each pin their own CUDA libraries, so each gets an environment.
python3 -m venv .venv/gpu-jax
python3 -m venv .venv/gpu-torch
.venv/gpu-jax/bin/pip install --quiet --editable ".[cuda,test]" keras
.venv/gpu-torch/bin/pip install --quiet torch lightning numpy
.venv/gpu-jax/bin/python -c "import jax; print(jax.devices('gpu'))"
.venv/gpu-torch/bin/python -c "import torch; print(torch.cuda.get_device_name())"

compare() {
    .venv/gpu-jax/bin/python -m benchmarks.training.run --rounds 15 \
        --fashion-mnist "$fashion_mnist" --cifar10 "$cifar10" --flowers "$flowers" \
        --torch-python .venv/gpu-torch/bin/python "$@"
}
compare --peers treadle jax nnx keras keras:32 pytorch pytorch:compile lightning
for dtype in float32 bfloat16; do
    compare --workloads resnet18 --dtype "$dtype" --peers treadle pytorch pytorch:compile
done
.venv/gpu-jax/bin/python -m pytest
