/* Stands in for libnvidia-ml: GPU 0 offers everything, GPU 1 little, as under MIG.
   STANDIN_FAULT names a file: with "lost" in it GPU 0 is lost, with "driver" nothing starts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;

static int fault(const char *name) {
    char text[16] = "";
    FILE *file = fopen(getenv("STANDIN_FAULT"), "r");
    if (file) { fgets(text, sizeof text, file); fclose(file); }
    return !strcmp(text, name);
}
static int first_only(long gpu) { return gpu != 1 ? NOT_SUPPORTED : fault("lost") ? GPU_IS_LOST : OK; }

const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlInitWithFlags(unsigned flags) { return fault("driver") ? DRIVER_NOT_LOADED : OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "550.1"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) { *out = index + 1; return OK; }
int nvmlDeviceGetUUID(long gpu, char *out, unsigned size) { sprintf(out, "GPU-%ld", gpu); return OK; }
int nvmlDeviceGetName(long gpu, char *out, unsigned size) { strcpy(out, gpu > 2 ? "Stand-in MIG 1c.3g.40gb" : "Stand-in"); return OK; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *out) { out[0] = 87; out[1] = 0; return first_only(gpu); }
int nvmlDeviceGetMemoryInfo_v2(long gpu, Memory *out) { out->total = 80ULL << 30; out->used = 5ULL << 30; return OK; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *out) { *out = 312500; return first_only(gpu); }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, u64 *out) { *out = 9000000500; return first_only(gpu); }
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *out) { *out = 61; return first_only(gpu); }
int nvmlDeviceGetClockInfo(long gpu, int clock, unsigned *out) { *out = 1000 * clock; return first_only(gpu); }
int nvmlDeviceGetTotalEccErrors(long gpu, int uncorrected, int kind, u64 *out) { *out = uncorrected ? 1 : 7; return first_only(gpu); }

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, Process *out) {
    *count = gpu == 1 ? 2 : 0;
    if (!*count) return OK;
    if (!out) return INSUFFICIENT_SIZE;
    out[0] = (Process){4242, 1 << 30};
    out[1] = (Process){4243, -1}; /* its memory is not known */
    return OK;
}

/* With "worn" in the file, GPU 0 has failed to remap a row. GPU 1 retires pages instead, and has
   one GPU instance with two compute instances, in places 1 and 2. */
enum { INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSTANCE = 100 };
typedef struct { char legacy[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned id, scope; long long time, latency; int type, status; u64 value; } Field;

int nvmlDeviceGetPciInfo_v3(long gpu, Pci *out) { out->bus = 0x3a + gpu; return OK; }
int nvmlDeviceGetMinorNumber(long gpu, unsigned *out) { *out = 4 - gpu; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long gpu, u64 *out) { *out = 0x44; return first_only(gpu); }
int nvmlDeviceGetViolationStatus(long gpu, int policy, u64 *out) { out[1] = 5000 + policy; return first_only(gpu); }
int nvmlDeviceGetNvLinkState(long gpu, unsigned link, unsigned *out) { *out = !link; return link > 1 ? INVALID_ARGUMENT : first_only(gpu); }
int nvmlDeviceGetMigMode(long gpu, unsigned *now, unsigned *next) { *now = gpu == 2; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long gpu, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned at, long *out) { *out = INSTANCE; return at == 1 || at == 2 ? OK : NOT_FOUND; }
int nvmlDeviceGetGpuInstanceId(long instance, unsigned *out) { *out = 9; return OK; }
int nvmlDeviceGetMemoryInfo(long instance, u64 *out) { out[0] = 40ULL << 30; out[1] = 39ULL << 30; out[2] = 1 << 30; return OK; }

int nvmlDeviceGetRemappedRows(long gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = 3; *failed = fault("worn"); *uncorrected = 1 + *failed;
    return first_only(gpu);
}
int nvmlDeviceGetRetiredPages(long gpu, int cause, unsigned *count, u64 *out) {
    *count = cause ? 0 : 2;
    return out || !*count ? OK : INSUFFICIENT_SIZE;
}
int nvmlDeviceGetFieldValues(long gpu, int count, Field *fields) {
    for (Field *one = fields; one < fields + count; one++) {
        one->status = one->id == 59 ? NOT_SUPPORTED : OK;
        one->value = one->id < 138 || one->scope == -1U ? one->id : 0;
    }
    return OK;
}
