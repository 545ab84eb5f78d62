#!/bin/sh
# A kind cluster whose worker has two simulated A100s in MIG mode. Run it from the repository's root, on Linux.
# UNTESTED with kind, which needs a container engine. The steps after loading the image are those of the end-to-end tests.
set -eu

cargo xtask image
kind create cluster --name gpuwright --config examples/kind/cluster.yaml
kind load image-archive --name gpuwright target/gpuwright.tar
helm install gpuwright charts/gpuwright --namespace gpuwright --create-namespace \
    --set topology.nodePools.a100.gpuProduct=NVIDIA-A100-SXM4-40GB,topology.nodePools.a100.gpuCount=2
kubectl wait node gpuwright-worker --for 'jsonpath={.metadata.labels.nvidia\.com/mig\.config\.state}=success' --timeout 3m
