/* A mock of `nvidia-smi -L`. Like the real one, it lists the GPUs whose nodes it may open,
 * numbered from 0. */
#include <errno.h>
#include <fcntl.h>
#include <nvml.h>
#include <stdio.h>
#include <unistd.h>

/* With no driver in the kernel, a node that the cgroup allows gives ENXIO, and any other EPERM. */
static int may_open(const char *path) {
    int node = open(path, O_RDWR);
    return node < 0 ? errno == ENXIO : close(node) == 0;
}

int main(void) {
    unsigned count, listed = 0;
    if (!may_open("/dev/nvidiactl") || nvmlInitWithFlags(0) || nvmlDeviceGetCount(&count)) {
        puts("Failed to initialize NVML");
        return 9;
    }
    for (unsigned index = 0; index < count; index++) {
        nvmlDevice_t device;
        unsigned minor;
        char path[32], name[NVML_DEVICE_NAME_V2_BUFFER_SIZE], uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
        if (nvmlDeviceGetHandleByIndex(index, &device) || nvmlDeviceGetMinorNumber(device, &minor) ||
            nvmlDeviceGetName(device, name, sizeof name) ||
            nvmlDeviceGetUUID(device, uuid, sizeof uuid))
            continue;
        snprintf(path, sizeof path, "/dev/nvidia%u", minor);
        if (may_open(path)) printf("GPU %u: %s (UUID: %s)\n", listed++, name, uuid);
    }
    if (!listed) puts("No devices found.");
    return listed ? 0 : 6;
}
