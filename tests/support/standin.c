/* A stand-in for libnvidia-ml.so.1. Its state is a table of numbers in a shared file, which
 * standin.py lays out (slots.h) and changes while a daemon runs. Row 0 is the driver's. */
#include <errno.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "slots.h"

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, GPU_LOST = 15 };
enum { NO_INSTANCE = -1, MIG_SLOTS = 7, MIB = 1 << 20 };
typedef unsigned long long u64;
typedef struct { int index, instance, part; } Device;
typedef struct { unsigned id, scope; int64_t time, latency; int type, status; u64 value; } Field;
typedef struct { unsigned pid; u64 memory; unsigned instance, compute_instance; } Process;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned id; int status; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; Device **first, **second; Metric metrics[]; } Metrics;
typedef struct { char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { unsigned version; Fabric fabric; unsigned health_mask; } Fabric2;
typedef struct { Device *device; u64 type, data; unsigned instance, compute_instance; } Event;

static volatile int64_t (*table)[SLOTS];
static Device devices[MOST_GPUS][MIG_SLOTS + 1][MIG_SLOTS];

#define DRIVER table[0]
#define GPU table[d->index + 1]

static int enter(volatile int64_t *row) {
    __sync_fetch_and_add(&row[CALLS], 1);
    while (row[HANGS]) usleep(20000);
    if (row[CRASHES]) *(volatile int *)0 = 0;
    if (row[DELAY_US]) usleep(row[DELAY_US]);
    return row[ERROR];
}

#define TRY(call) do { int status = call; if (status) return status; } while (0)
#define ENTER TRY(enter(DRIVER)); TRY(enter(GPU))
/* A slot below zero is a reading that the card does not support. */
#define GETTER(name, type, value, ...) \
    int nvmlDeviceGet##name(Device *d, ##__VA_ARGS__, type *out) { \
        ENTER; int64_t found = value; if (found < 0) return UNSUPPORTED; *out = found; return OK; }
#define LINK_GETTER(name, value, ...) \
    int nvmlDeviceGetNvLink##name(Device *d, unsigned link, ##__VA_ARGS__, unsigned *out) { \
        ENTER; TRY(has_link(d, link)); *out = value; return OK; }

int nvmlInitWithFlags(unsigned flags) {
    int file = open(getenv("STANDIN_STATE") ?: "/dev/standin.state", O_RDWR); /* the virtual machine's */
    table = mmap(0, sizeof *table * (MOST_GPUS + 1), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    __sync_fetch_and_add(&DRIVER[STARTS], 1);
    for (int i = 0; i < MOST_GPUS; i++)
        for (int m = 0; m <= MIG_SLOTS; m++)
            for (int p = 0; p < MIG_SLOTS; p++) devices[i][m][p] = (Device){i, m ? m : NO_INSTANCE, m ? p : NO_INSTANCE};
    return enter(DRIVER);
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "580.0.0"); return OK; }

/* NVML does not list a GPU whose device node the caller's cgroup denies. */
static int listed(int index) {
    if (table[index + 1][ABSENT]) return 0;
    if (!DRIVER[OPENS_NODES]) return 1;
    char path[32];
    sprintf(path, "/dev/nvidia%d", (int)table[index + 1][MINOR]);
    int node = open(path, O_RDWR);
    if (node >= 0) close(node);
    return node >= 0 || errno == ENXIO; /* allowed, but no kernel driver is behind it */
}
int nvmlDeviceGetCount_v2(unsigned *out) {
    *out = 0;
    for (int i = 0; i < DRIVER[GPUS]; i++) *out += listed(i);
    return enter(DRIVER);
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    for (int i = 0; i < DRIVER[GPUS]; i++)
        if (listed(i) && !index--) { Device *d = *out = devices[i][0]; ENTER; return OK; }
    return INVALID;
}
int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) {
    ENTER;
    if (d->instance == NO_INSTANCE) sprintf(out, "GPU-00000000-0000-0000-0000-%012d", (int)(d->index + GPU[UUID_OFFSET]));
    else sprintf(out, "MIG-00000000-0000-%04d-%04d-%012d", d->part, d->instance, d->index);
    return OK;
}
int nvmlDeviceGetName(Device *d, char *out, unsigned size) {
    ENTER;
    const char *forms[] = {"", "-SXM5-80GB", " PCIe", " 80GB HBM3"};
    if (GPU[BAD_NAME]) strcpy(out, "\xf8\x95");
    else sprintf(out, "Stand-in H100%s%s", forms[GPU[NAME]], d->instance == NO_INSTANCE ? "" : GPU[COMPUTE_INSTANCES] ? " MIG 1c.3g.40gb" : " MIG 1g.10gb");
    return OK;
}
int nvmlDeviceGetSerial(Device *d, char *out, unsigned size) {
    ENTER; sprintf(out, "%lld", (long long)GPU[SERIAL] + d->index); return GPU[SERIAL] < 0 ? UNSUPPORTED : OK;
}
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *out) {
    ENTER; sprintf(out->bus_id, "00000000:%02X:00.0", 0x1A + d->index); return OK;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}
static int64_t corrected(Device *d) { return GPU[ECC_CORRECTED] + GPU[ECC_CORRECTED_A_SECOND] * seconds(); }

GETTER(Index, unsigned, d->index)
GETTER(MinorNumber, unsigned, GPU[MINOR])
GETTER(PowerUsage, unsigned, GPU[POWER_MW])
GETTER(EnforcedPowerLimit, unsigned, GPU[LIMIT_MW])
GETTER(PowerManagementLimit, unsigned, GPU[LIMIT_MW])
GETTER(PowerManagementDefaultLimit, unsigned, GPU[DEFAULT_LIMIT_MW])
GETTER(TotalEnergyConsumption, u64, GPU[ENERGY_MJ])
GETTER(Temperature, unsigned, GPU[TEMPERATURE], int sensor)
GETTER(ClockInfo, unsigned, clock == 2 ? 2619 : GPU[SM_MHZ], int clock)
GETTER(MaxClockInfo, unsigned, clock == 2 ? 2619 : 1980, int clock)
GETTER(CurrentClocksThrottleReasons, u64, GPU[CLOCK_REASONS])
GETTER(FanSpeed, unsigned, -1)
GETTER(CurrPcieLinkGeneration, unsigned, GPU[PCIE_GENERATION])
GETTER(MaxPcieLinkGeneration, unsigned, GPU[PCIE_MAX_GENERATION])
GETTER(CurrPcieLinkWidth, unsigned, GPU[PCIE_LANES])
GETTER(MaxPcieLinkWidth, unsigned, GPU[PCIE_MAX_LANES])
GETTER(PcieReplayCounter, unsigned, 2)
GETTER(PcieThroughput, unsigned, way ? 2048 : 1024, int way)
GETTER(TotalEccErrors, u64, uncorrected ? GPU[ECC_UNCORRECTED] : corrected(d), int uncorrected, int lifetime)
GETTER(MaxMigDeviceCount, unsigned, MIG_SLOTS)
GETTER(GpuInstanceId, unsigned, d->instance)
GETTER(ComputeInstanceId, unsigned, d->part)
GETTER(SupportedEventTypes, u64, 8)

int nvmlDeviceGetUtilizationRates(Device *d, unsigned *out) {
    ENTER;
    if (GPU[MIG_INSTANCES] || GPU[UTILIZATION] < 0) return UNSUPPORTED;
    __sync_fetch_and_add(&GPU[POLLS], 1);
    out[0] = GPU[UTILIZATION], out[1] = GPU[MEMORY_ACTIVITY];
    return OK;
}
int nvmlDeviceGetEncoderUtilization(Device *d, unsigned *out, unsigned *period) { ENTER; *out = GPU[ENCODER]; return OK; }
int nvmlDeviceGetDecoderUtilization(Device *d, unsigned *out, unsigned *period) { ENTER; *out = GPU[DECODER]; return OK; }
int nvmlDeviceGetRemappedRows(Device *d, unsigned *correctable, unsigned *uncorrectable, unsigned *pending, unsigned *failed) {
    ENTER; *correctable = 1, *uncorrectable = 0, *pending = GPU[REMAP_PENDING], *failed = GPU[REMAP_FAILED]; return OK;
}

int nvmlDeviceGetGpuFabricInfo(Device *d, Fabric *out) {
    ENTER;
    if (GPU[FABRIC_STATE] < 0) return UNSUPPORTED;
    out->state = GPU[FABRIC_STATE], out->status = GPU[FABRIC_STATUS];
    return OK;
}

static int memory(Device *d, u64 *total, u64 *used) {
    ENTER;
    if (GPU[MEMORY_MIB] < 0) return UNSUPPORTED;
    if (GPU[MIG_INSTANCES] && d->instance == NO_INSTANCE) return NO_PERMISSION;
    *total = (u64)MIB * (d->instance == NO_INSTANCE ? 81920 : 10240);
    *used = (u64)MIB * (d->instance == NO_INSTANCE ? GPU[MEMORY_MIB] : 100 * d->instance);
    return OK;
}
int nvmlDeviceGetMemoryInfo(Device *d, u64 *out) {
    TRY(memory(d, &out[0], &out[2])); out[2] += 512 * MIB, out[1] = out[0] - out[2]; return OK;
}

static int parts(Device *d) { return GPU[COMPUTE_INSTANCES] ? GPU[COMPUTE_INSTANCES] : 1; }
int nvmlDeviceGetMigMode(Device *d, unsigned *now, unsigned *next) { ENTER; *now = *next = GPU[MIG_INSTANCES] > 0; return OK; }
int nvmlDeviceIsMigDeviceHandle(Device *d, unsigned *out) { *out = d->instance != NO_INSTANCE; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned slot, Device **out) {
    ENTER; *out = &devices[d->index][slot / parts(d) + 1][slot % parts(d)];
    return slot < GPU[MIG_INSTANCES] * parts(d) ? OK : NOT_FOUND;
}

/* Under MIG, the first process is in the first compute instance, the second in the next, and so on. */
int nvmlDeviceGetComputeRunningProcesses_v2(Device *d, unsigned *count, Process *out) {
    ENTER;
    if (GPU[MIG_INSTANCES] && d->instance == NO_INSTANCE) return NO_PERMISSION;
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < MOST_PROCESSES; i++)
        if (GPU[PIDS + i] && (d->instance == NO_INSTANCE || (d->instance - 1) * parts(d) + d->part == i) && ++*count <= room)
            out[*count - 1] = (Process){GPU[PIDS + i], 1024 * MIB, d->instance, d->part};
    return *count > room ? TOO_SMALL : OK;
}
int nvmlDeviceGetGraphicsRunningProcesses_v2(Device *d, unsigned *count, Process *out) { ENTER; *count = 0; return OK; }
int nvmlDeviceGetProcessUtilization(Device *d, void *out, unsigned *count, u64 since) { ENTER; return NOT_FOUND; }

static int has_link(Device *d, unsigned link) { return !GPU[LINKS] ? UNSUPPORTED : link < GPU[LINKS] ? OK : INVALID; }
static int link_state(Device *d, unsigned link) { return GPU[LINKS_DOWN] >> link & 1 ? 0 : GPU[LINKS_ASLEEP] >> link & 1 ? 2 : 1; }
static u64 link_kib(Device *d, unsigned link) {
    return GPU[LINK_KIB] + link + GPU[LINK_KIB_A_SECOND] * seconds();
}
LINK_GETTER(State, link_state(d, link) > 0)
LINK_GETTER(Version, GPU[NVLINK5] ? 7 : 6)
LINK_GETTER(RemoteDeviceType, 2)
LINK_GETTER(Capability, capability != 4, int capability)
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *d, unsigned link, Pci *out) {
    ENTER; TRY(has_link(d, link));
    sprintf(out->bus_id, GPU[NVLINK5] ? "FFFFFFFF:FF:FF.0" : "00000000:%02X:00.0", 5 + link % 4);
    return OK;
}
int nvmlDeviceGetNvLinkErrorCounter(Device *d, unsigned link, int counter, u64 *out) {
    ENTER; TRY(has_link(d, link));
    *out = counter == 2 && !link ? GPU[LINK_ERRORS] : 0;
    return GPU[NVLINK5] ? UNSUPPORTED : OK;
}

static int64_t link_field(Device *d, unsigned id, unsigned link) {
    if (has_link(d, link)) return -1;
    int64_t errors = link ? 0 : GPU[LINK_ERRORS];
    if (id == 90) return 25781;
    if (!GPU[NVLINK5] && id >= 138 && id <= 141) return link_kib(d, link) * (id - 137);
#ifndef OLD_DRIVER
    if (id == 146) return 32 + link;
    if (id == 164) return GPU[NVLINK5] ? 53125 : 26562;
    if (id == 165) return link_state(d, link);
    if (!GPU[NVLINK5]) return id == 163 ? errors : id == 161 || id == 162 ? 0 : -1;
    if (id == 202 || id == 204) return link_kib(d, link) * 1024 * (id == 202 ? 1 : 2);
    if (id == 220 && !link) return GPU[EFFECTIVE_BER];
    if (id >= 206 && id <= 221) return id == 221 ? errors : 0;
#endif
    return -1;
}
static int64_t field(Device *d, unsigned id, unsigned scope) {
    switch (id) {
    case 82: return 48;
    case 91: return GPU[LINKS];
#ifndef OLD_DRIVER
    case 3: return corrected(d);
    case 4: case 6: return GPU[ECC_UNCORRECTED];
    case 94: return 2;
    case 142: return 1;
    case 143: return 0;
    case 144: return GPU[REMAP_PENDING];
    case 145: return GPU[REMAP_FAILED];
    case 230: return GPU[RECOVERY_ACTION];
#endif
    }
    return link_field(d, id, scope);
}
int nvmlDeviceGetFieldValues(Device *d, int count, Field *fields) {
    ENTER;
    for (Field *f = fields; f < fields + count; f++) {
        int64_t value = field(d, f->id, f->scope);
        /* A failed entry holds a believable 0, and a narrow one garbage in its upper half. */
        f->status = value < 0 ? UNSUPPORTED : OK;
        f->type = f->id == 82 || f->id == 165 ? 1 : 3;
        f->value = value < 0 ? 0 : value | (f->type == 1 ? 0xBADull << 32 : 0);
    }
    return OK;
}

int nvmlEventSetCreate(char **set) { *set = calloc(MOST_GPUS, 1); return OK; }
int nvmlEventSetFree(char *set) { free(set); return OK; }
int nvmlDeviceRegisterEvents(Device *d, u64 types, char *set) {
    ENTER; TRY(GPU[REGISTER_ERROR]);
    if (GPU[DROPS_XIDS]) GPU[XIDS] = 0;
    set[d->index] = 1;
    return OK;
}
/* Sleeps until standin.py changes something: polling would count as the daemon's CPU time. */
int nvmlEventSetWait_v2(char *set, Event *out, unsigned milliseconds) {
    struct timespec most = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    for (;;) {
        int changes = DRIVER[CHANGES];
        TRY(DRIVER[ERROR]);
        for (int i = 0; i < DRIVER[GPUS]; i++) {
            Device *d = devices[i][0];
            int64_t left = set[i] ? GPU[XIDS] : 0;
            if (left > 0) {
                *out = (Event){d, 8, GPU[XID], NO_INSTANCE, NO_INSTANCE};
                for (; left > 0; left = GPU[XIDS])
                    if (__sync_bool_compare_and_swap(&GPU[XIDS], left, left - 1)) return OK;
            }
            if (set[i]) TRY(GPU[ERROR] == GPU_LOST ? GPU_LOST : GPU[WAIT_ERROR]);
        }
        if (syscall(SYS_futex, &DRIVER[CHANGES], FUTEX_WAIT, changes, &most) && errno == ETIMEDOUT) return TIMEOUT;
    }
}

#ifndef OLD_DRIVER
GETTER(CurrentClocksEventReasons, u64, GPU[CLOCK_REASONS])
GETTER(GpuMaxPcieLinkGeneration, unsigned, GPU[PCIE_GPU_MAX_GENERATION])
int nvmlDeviceGetGpuFabricInfoV(Device *d, Fabric2 *out) {
    if (out->version != (2 << 24 | sizeof *out)) return 25;
    out->health_mask = GPU[FABRIC_HEALTH_MASK];
    return nvmlDeviceGetGpuFabricInfo(d, &out->fabric);
}
int nvmlDeviceGetMemoryInfo_v2(Device *d, u64 *out) {
    TRY(memory(d, &out[1], &out[4])); out[2] = 512 * MIB, out[3] = out[1] - out[2] - out[4]; return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *out) { return nvmlDeviceGetComputeRunningProcesses_v2(d, count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *d, unsigned *count, Process *out) { ENTER; *count = 0; return OK; }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Device *d, unsigned *count, Process *out) { ENTER; *count = 0; return OK; }

int nvmlGpmQueryDeviceSupport(Device *d, unsigned *out) { ENTER; out[1] = GPU[SM_ACTIVITY] >= 0; return OK; }
int nvmlGpmSampleAlloc(Device ***out) { *out = calloc(1, sizeof(Device *)); return OK; }
int nvmlGpmSampleFree(Device **sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Device *d, Device **sample) { ENTER; *sample = d; return GPU[MIG_INSTANCES] ? UNSUPPORTED : OK; }
int nvmlGpmMigSampleGet(Device *d, unsigned instance, Device **sample) { ENTER; *sample = devices[d->index][instance]; return OK; }
int nvmlGpmMetricsGet(Metrics *request) {
    Device *d = *request->first;
    if (!d || d != *request->second) return INVALID;
    ENTER;
    double busy = d->instance == NO_INSTANCE ? GPU[SM_ACTIVITY] : 10 * d->instance;
    for (Metric *m = request->metrics; m < request->metrics + request->count; m++)
        m->status = OK, m->value = m->id <= 2 ? busy : m->id < 20 ? busy / 2 : m->id;
    for (Metric *m = request->metrics; m < request->metrics + request->count; m++)
        if (m->id == 1 && GPU[GRAPHICS_ACTIVITY]) m->value = GPU[GRAPHICS_ACTIVITY];
    return OK;
}
#endif
