/* A mock of libcuda. It counts the GPUs whose nodes it may open, and computes nothing. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { CUDA_SUCCESS = 0, CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_UNKNOWN = 999 };
enum { GPU_MINORS = 254 };

static int may_open(const char *path) {
    int node = open(path, O_RDWR);
    return node < 0 ? errno == ENXIO : close(node) == 0;
}

int cuDeviceGetCount(int *count) {
    *count = 0;
    for (int minor = 0; minor < GPU_MINORS; minor++) {
        char path[32];
        snprintf(path, sizeof path, "/dev/nvidia%d", minor);
        *count += may_open(path);
    }
    return CUDA_SUCCESS;
}

int cuInit(unsigned flags) {
    int count;
    cuDeviceGetCount(&count);
    if (!count || !may_open("/dev/nvidiactl")) return CUDA_ERROR_NO_DEVICE;
    return may_open("/dev/nvidia-uvm") ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}
