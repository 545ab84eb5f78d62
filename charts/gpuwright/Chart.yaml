apiVersion: v2
name: gpuwright
description: Partitions, shares, passes through and labels NVIDIA GPUs, with one pod on each GPU node
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">= 1.30.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
