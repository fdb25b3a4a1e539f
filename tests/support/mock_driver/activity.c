/* What runs on the mock driver's GPUs, and their events. tests/support/activity.py writes both. */
#include "device.h"
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

enum kind { COMPUTE, GRAPHICS, MPS };
enum { MAX_PROCESSES = 2048 };

struct activity {
    unsigned long long memory;
    unsigned load, count;
    struct process { unsigned kind, pid, load; unsigned long long memory; } rows[MAX_PROCESSES];
};

static void read_activity(nvmlDevice_t device, struct activity *now) {
    now->memory = now->load = now->count = 0;
    FILE *file = mock_open(device->uuid, ".activity", "re");
    if (!file) return;
    struct process *row = now->rows;
    if (fscanf(file, "%llu %u", &now->memory, &now->load) == 2)
        while (now->count < MAX_PROCESSES &&
               fscanf(file, "%u %u %llu %u", &row->kind, &row->pid, &row->memory, &row->load) == 4)
            now->count++, row++;
    fclose(file);
}

static int under_mig(nvmlDevice_t device) { return device->partitioned || device->parent >= 0; }

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    struct activity now;
    read_activity(device, &now);
    *memory = (nvmlMemory_t){
        .total = device->memory, .free = device->memory - now.memory, .used = now.memory};
    return mock_fault(device, MEMORY);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlMemory_t plain;
    nvmlReturn_t result = nvmlDeviceGetMemoryInfo(device, &plain);
    *memory = (nvmlMemory_v2_t){
        .version = nvmlMemory_v2, .total = plain.total, .free = plain.free, .used = plain.used};
    return result;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    struct activity now;
    read_activity(device, &now);
    *rates = (nvmlUtilization_t){.gpu = now.load};
    return mock_fault(device, LOAD) ?: under_mig(device) ? NVML_ERROR_NOT_SUPPORTED : 0;
}

static nvmlReturn_t list(nvmlDevice_t device, enum kind kind, unsigned *count,
                         nvmlProcessInfo_t *rows) {
    struct activity now;
    read_activity(device, &now);
    unsigned room = *count;
    *count = 0;
    for (struct process *each = now.rows; each < now.rows + now.count; each++)
        if (each->kind == kind && (*count)++ < room)
            *rows++ = (nvmlProcessInfo_t){.pid = each->pid, .usedGpuMemory = each->memory,
                                          .gpuInstanceId = device->gpu_instance,
                                          .computeInstanceId = device->compute_instance};
    return mock_fault(device, PROCESSES) ?: *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : 0;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *rows) {
    return list(device, COMPUTE, count, rows);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                      nvmlProcessInfo_t *rows) {
    return list(device, GRAPHICS, count, rows);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                        nvmlProcessInfo_t *rows) {
    return list(device, MPS, count, rows);
}

static unsigned long long microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

/* The driver keeps about this many samples of each unit, taken this many microseconds apart. */
enum { BUFFERED = 100, PERIOD = 166667 };

/* Work that was too short for a point sample. Its unit is an nvmlSamplingType_t. */
struct burst { unsigned long long time; unsigned pid, unit; };

static int next_burst(FILE *log, struct burst *it) {
    return log && fscanf(log, "%llu %u %u", &it->time, &it->pid, &it->unit) == 3;
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t unit,
                                  unsigned long long since, nvmlValueType_t *type, unsigned *count,
                                  nvmlSample_t *rows) {
    nvmlReturn_t fault = mock_fault(device, LOAD) ?: mock_fault(device, SAMPLES);
    if (fault || under_mig(device)) return fault ?: NVML_ERROR_NOT_SUPPORTED;
    if (unit > NVML_DEC_UTILIZATION_SAMPLES) return NVML_ERROR_INVALID_ARGUMENT;
    *type = NVML_VALUE_TYPE_UNSIGNED_INT;
    if (!rows) return *count = BUFFERED, NVML_SUCCESS;
    struct activity now;
    read_activity(device, &now);
    unsigned long long oldest = microseconds(CLOCK_REALTIME) / PERIOD - BUFFERED + 1;
    unsigned loads[BUFFERED] = {0}, room = *count;
    if (unit == NVML_GPU_UTILIZATION_SAMPLES) loads[BUFFERED - 1] = now.load;
    FILE *log = mock_open(device->uuid, ".bursts", "re");
    for (struct burst each; next_burst(log, &each);) {
        unsigned long long place = each.time / PERIOD + 1 - oldest;
        if (each.unit == unit && place < BUFFERED) loads[place] = 1;
    }
    if (log) fclose(log);
    *count = 0;
    for (unsigned place = 0; place < BUFFERED && *count < room; place++)
        if ((oldest + place) * PERIOD > since)
            rows[(*count)++] = (nvmlSample_t){.timeStamp = (oldest + place) * PERIOD,
                                              .sampleValue.uiVal = loads[place]};
    return *count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

/* One row for each process that has worked since then, with the time of its latest work. */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t *rows, unsigned *count,
                                             unsigned long long since) {
    if (under_mig(device)) return NVML_ERROR_NOT_SUPPORTED;
    struct activity now;
    read_activity(device, &now);
    static nvmlProcessUtilizationSample_t found[MAX_PROCESSES];
    unsigned long long time = microseconds(CLOCK_REALTIME);
    unsigned room = rows ? *count : 0, total = 0;
    for (struct process *each = now.rows; each < now.rows + now.count; each++)
        if (each->load)
            found[total++] = (nvmlProcessUtilizationSample_t){
                .pid = each->pid, .smUtil = each->load, .timeStamp = time};
    FILE *log = mock_open(device->uuid, ".bursts", "re");
    for (struct burst each; total < MAX_PROCESSES && next_burst(log, &each);) {
        if (each.time <= since || each.time + BUFFERED * PERIOD < time) continue;
        unsigned place = 0;
        while (place < total && found[place].pid != each.pid) place++;
        /* Over the whole buffer, the mean load of a burst rounds to 0. */
        if (place == total) found[total++] = (nvmlProcessUtilizationSample_t){.pid = each.pid};
        if (found[place].timeStamp < each.time) found[place].timeStamp = each.time;
    }
    if (log) fclose(log);
    nvmlReturn_t fault = mock_fault(device, LOAD);
    if (fault || !total) return fault ?: NVML_ERROR_NOT_FOUND;
    /* Asked for the size, the driver gives that of its buffer. */
    *count = rows || total > BUFFERED ? total : BUFFERED;
    if (total > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    memcpy(rows, found, total * sizeof *rows);
    return NVML_SUCCESS;
}

/* Every set reads the one log of events. As with the driver, it gets none from before it asked. */
struct nvmlEventSet_st {
    FILE *log;
    int changes;
    unsigned long long types[MAX_DEVICES];
    long since[MAX_DEVICES];
};

static const unsigned long long SUPPORTED =
    nvmlEventTypeXidCriticalError | nvmlEventTypeDoubleBitEccError | nvmlEventTypeSingleBitEccError;

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *made) {
    FILE *log = mock_open("events", "", "re");
    if (!log) return NVML_ERROR_UNKNOWN;
    nvmlEventSet_t set = *made = calloc(1, sizeof *set);
    set->log = log;
    set->changes = inotify_init1(IN_CLOEXEC);
    return inotify_add_watch(set->changes, mock_live, IN_MODIFY) < 0 ? NVML_ERROR_UNKNOWN : 0;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    fclose(set->log);
    close(set->changes);
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
    *types = SUPPORTED;
    return device->parent < 0 ? mock_fault(device, EVENTS) : NVML_ERROR_INVALID_ARGUMENT;
}

/* Tell a test that waits for it that this process now hears the GPU's events. */
static void announce(nvmlDevice_t device) {
    FILE *watchers = mock_open(device->uuid, ".watchers", "ae");
    if (!watchers) return;
    fprintf(watchers, "%d\n", getpid());
    fclose(watchers);
    FILE *bell = mock_open("bell", "", "r+e");
    if (bell) fputc('!', bell), fclose(bell);
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
    unsigned long long supported;
    nvmlReturn_t result = nvmlDeviceGetSupportedEventTypes(device, &supported);
    if (result || types & ~supported) return result ?: NVML_ERROR_NOT_SUPPORTED;
    long index = device - mock_devices, position = ftell(set->log);
    fseek(set->log, 0, SEEK_END);
    if (!set->types[index]) set->since[index] = ftell(set->log);
    fseek(set->log, position, SEEK_SET);
    set->types[index] |= types;
    announce(device);
    return NVML_SUCCESS;
}

/* Whether the log has one more event for this set. It may be a `fault` of the wait itself. */
static int next_event(nvmlEventSet_t set, nvmlEventData_t *event, int *fault) {
    unsigned index;
    clearerr(set->log);
    while (fscanf(set->log, "%u %d %llu %llu %u %u", &index, fault, &event->eventType,
                  &event->eventData, &event->gpuInstanceId, &event->computeInstanceId) == 6) {
        if (index >= MAX_DEVICES || ftell(set->log) <= set->since[index]) continue;
        event->device = &mock_devices[index];
        if (set->types[index] & (*fault ? SUPPORTED : event->eventType)) return 1;
    }
    return 0;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout) {
    long long end = microseconds(CLOCK_MONOTONIC) / 1000 + timeout;
    int fault;
    while (!next_event(set, event, &fault)) {
        long long left = end - microseconds(CLOCK_MONOTONIC) / 1000;
        if (left <= 0) return NVML_ERROR_TIMEOUT;
        char changes[4096];
        struct pollfd waited = {.fd = set->changes, .events = POLLIN};
        if (poll(&waited, 1, left > INT_MAX ? INT_MAX : left) > 0 &&
            read(set->changes, changes, sizeof changes) < 0)
            return NVML_ERROR_UNKNOWN;
    }
    return mock_suffer(fault);
}
