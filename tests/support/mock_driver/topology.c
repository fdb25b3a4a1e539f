/* Where the mock driver's GPUs sit, how they are linked, and their MIG slices. */
#include "device.h"
#include <string.h>

enum { MAX_SLICES = 7, WORD_BITS = 64 };

static nvmlReturn_t of_whole_gpu(nvmlDevice_t device, enum query query) {
    return device->parent < 0 ? mock_fault(device, query) : NVML_ERROR_INVALID_ARGUMENT;
}

static void locate(unsigned index, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){.bus = 0x1a + index};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, pci->bus, 0);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    locate(device - mock_devices, pci);
    return of_whole_gpu(device, TOPOLOGY);
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long *set) {
    for (unsigned word = 0; word < words; word++)
        set[word] = word < CPU_WORDS ? device->cpus[word] : 0;
    return of_whole_gpu(device, TOPOLOGY);
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned words, unsigned long *set,
                                         nvmlAffinityScope_t scope) {
    if (device->numa_node < 0) return NVML_ERROR_NOT_SUPPORTED;
    for (unsigned word = 0; word < words; word++)
        set[word] = word == device->numa_node / WORD_BITS ? 1UL << device->numa_node % WORD_BITS : 0;
    return of_whole_gpu(device, TOPOLOGY);
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t one, nvmlDevice_t other,
                                                 nvmlGpuTopologyLevel_t *level) {
    int neighbours = one->pcie_switch >= 0 && one->pcie_switch == other->pcie_switch;
    *level = neighbours ? NVML_TOPOLOGY_SINGLE : NVML_TOPOLOGY_NODE;
    if (one->numa_node != other->numa_node) *level = NVML_TOPOLOGY_SYSTEM;
    return of_whole_gpu(one, TOPOLOGY) ?: of_whole_gpu(other, TOPOLOGY);
}

static nvmlReturn_t of_link(nvmlDevice_t device, unsigned link) {
    if (link >= NVML_NVLINK_MAX_LINKS) return NVML_ERROR_INVALID_ARGUMENT;
    if (device->nvlinks[link] == NO_LINK) return NVML_ERROR_NOT_SUPPORTED;
    return of_whole_gpu(device, TOPOLOGY);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *state) {
    *state = device->partitioned ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED;
    return of_link(device, link);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *type) {
    nvmlReturn_t result = of_link(device, link);
    if (result) return result;
    int to_switch = device->nvlinks[link] == TO_SWITCH;
    *type = to_switch ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link,
                                                 nvmlPciInfo_t *pci) {
    nvmlReturn_t result = of_link(device, link);
    if (!result) locate(device->nvlinks[link] < 0 ? MAX_DEVICES : device->nvlinks[link], pci);
    return result;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    *current = *pending = device->partitioned;
    return of_whole_gpu(device, MIG);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    *count = MAX_SLICES;
    return of_whole_gpu(device, MIG);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned slot,
                                                 nvmlDevice_t *slice) {
    for (unsigned index = 0; index < mock_device_count; index++) {
        *slice = &mock_devices[index];
        if ((*slice)->parent == device - mock_devices && (*slice)->slot == slot)
            return mock_fault(*slice, HANDLE);
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *is_slice) {
    *is_slice = device->parent >= 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t slice, nvmlDevice_t *gpu) {
    if (slice->parent < 0) return NVML_ERROR_INVALID_ARGUMENT;
    *gpu = &mock_devices[slice->parent];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t slice, unsigned *id) {
    *id = slice->gpu_instance;
    return slice->parent < 0 ? NVML_ERROR_NOT_SUPPORTED : mock_fault(slice, MIG);
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t slice, unsigned *id) {
    *id = slice->compute_instance;
    return slice->parent < 0 ? NVML_ERROR_NOT_SUPPORTED : mock_fault(slice, MIG);
}
