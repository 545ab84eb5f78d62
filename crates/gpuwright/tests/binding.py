"""Drives the simulated library through NVIDIA's Python binding. GPU 0 is a T4, and GPU 1 an A100."""

import ctypes
import subprocess
import sys

import pynvml as nvml


def refused(code, call, *arguments):
    try:
        call(*arguments)
    except nvml.NVMLError as error:
        assert error.value == code, error
    else:
        raise AssertionError(f"{call.__name__} succeeded")


def mig_devices(gpu):
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
        except nvml.NVMLError_NotFound:
            continue


def create(gpu):
    refused(nvml.NVML_ERROR_NOT_SUPPORTED, nvml.nvmlDeviceGetMigMode, nvml.nvmlDeviceGetHandleByIndex(0))
    assert nvml.nvmlDeviceGetName(gpu) == "NVIDIA A100-SXM4-40GB"
    assert nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).total == 40 << 30
    pci = nvml.nvmlDeviceGetPciInfo(gpu)
    assert pci.pciDeviceId == 0x20B010DE
    assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByPciBusId(pci.busId)) == 1
    assert nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_ENABLE) == nvml.NVML_SUCCESS

    for index, name, profile_id, slices in [(2, "MIG 3g.20gb", 9, 3), (0, "MIG 1g.5gb", 19, 1)]:
        profile = nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, index)
        assert (profile.name, profile.id, profile.sliceCount) == (name, profile_id, slices)
        instance = nvml.nvmlDeviceCreateGpuInstance(gpu, profile.id)
        assert nvml.nvmlGpuInstanceGetInfo(instance).profileId == profile_id
        part = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, 0)
        assert (part.name, part.multiprocessorCount) == (name, 14 * slices)
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, part.id)
    assert nvml.nvmlDeviceGetGpuInstanceRemainingCapacity(gpu, 19) == 3
    refused(nvml.NVML_ERROR_INSUFFICIENT_RESOURCES, nvml.nvmlDeviceCreateGpuInstance, gpu, 9)
    assert [nvml.nvmlDeviceGetAttributes(one).memorySizeMB for one in mig_devices(gpu)] == [4864, 19968]


def show(gpu):
    for device in mig_devices(gpu):
        assert nvml.nvmlDeviceIsMigDeviceHandle(device)
        print(nvml.nvmlDeviceGetUUID(device))


def events(gpu):
    listener = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(gpu, nvml.nvmlDeviceGetSupportedEventTypes(gpu), listener)
    refused(nvml.NVML_ERROR_TIMEOUT, nvml.nvmlEventSetWait, listener, 1)
    for index, code in [("0", "48"), ("1", "79")]:
        subprocess.run([sys.argv[2], "sim", "xid", "--sim-dir", "sim", "--gpu", index, code], check=True)
    event = nvml.nvmlEventSetWait(listener, 60_000)
    assert (event.eventType, event.eventData) == (nvml.nvmlEventTypeXidCriticalError, 79)
    assert nvml.nvmlDeviceGetIndex(event.device) == 1
    nvml.nvmlEventSetFree(listener)


def destroy(gpu):
    places = [(nvml.nvmlDeviceGetGpuInstanceId(one), nvml.nvmlDeviceGetComputeInstanceId(one)) for one in mig_devices(gpu)]
    for instance_id, compute_id in places:
        instance = nvml.nvmlDeviceGetGpuInstanceById(gpu, instance_id)
        refused(nvml.NVML_ERROR_IN_USE, nvml.nvmlGpuInstanceDestroy, instance)
        nvml.nvmlComputeInstanceDestroy(nvml.nvmlGpuInstanceGetComputeInstanceById(instance, compute_id))
        nvml.nvmlGpuInstanceDestroy(instance)
        refused(nvml.NVML_ERROR_INVALID_ARGUMENT, nvml.nvmlGpuInstanceDestroy, instance)
    refused(nvml.NVML_ERROR_INVALID_ARGUMENT, nvml.nvmlDeviceGetMigMode, ctypes.c_void_p(12345))
    nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_DISABLE)


nvml.nvmlInit()
{"create": create, "list": show, "events": events, "destroy": destroy}[sys.argv[1]](nvml.nvmlDeviceGetHandleByIndex(1))
nvml.nvmlShutdown()
refused(nvml.NVML_ERROR_UNINITIALIZED, nvml.nvmlDeviceGetCount)
