/* A stand-in for both libcuda and libcupti. launch() records a call and a kernel of kernel_ns.
   synchronize() shows CUPTI 13's flaw: a call whose end goes unseen lends its id to all later ones.
   The offsets are those of CUpti_ActivityAPI and CUpti_ActivityKernel10. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define PUT(type, at, value) (*(type *)(record + (at)) = (value))
static void (*request)(uint8_t **, size_t *, size_t *);
static void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *buffer;
static size_t size, filled, dropped;
static int started, enabled, launches; /* enabled has a bit for each kind */
int kernel_ns = 5000;
static __thread int stuck_id;
enum { CALLS = 1 << 5, KERNELS = 1 << 10 };

int cuInit(int flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
int cuDeviceGetAttribute(int *value, int name, int device) { *value = 9; return 0; }
int is_traced(void) { return enabled; }
void synchronize(int microseconds) {
    int seen = enabled & CALLS;
    usleep(microseconds);
    if (seen && !(enabled & CALLS)) stuck_id = ++launches;
}

int cuptiActivityRegisterCallbacks(void *first, void *second) {
    request = first, complete = second;
    return getenv("CUPTI_REFUSES") ? 35 : 0;
}
int cuptiGetResultString(int status, const char **text) { *text = "NO_PRIVILEGES"; return 0; }
int cuptiGetCallbackName(int api, int id, const char **name) { *name = "cudaLaunchKernel_v7000"; return 0; }
int cuptiActivityEnable(int kind) { enabled |= 1 << kind; return 0; }
int cuptiActivityDisable(int kind) { enabled &= ~(1 << kind); return 0; }
int cuptiActivityGetNumDroppedRecords(void *context, int stream, size_t *count) {
    *count = dropped, dropped = 0;
    return 0;
}
int cuptiGetTimestamp(uint64_t *now) { /* not the program's clock */
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    *now = t.tv_sec * 1000000000ull + t.tv_nsec;
    return 0;
}
int cuptiActivityGetNextRecord(uint8_t *first, size_t valid, uint8_t **record) {
    *record += **record == 10 ? 216 : 40;
    return *record < first + valid ? 0 : 12;
}
static void hand_back(void) {
    if (buffer) complete(NULL, 0, buffer, size, filled);
    buffer = NULL, filled = 0;
}
int cuptiActivityFlushAll(int flags) {
    pthread_mutex_lock(&lock), hand_back(), pthread_mutex_unlock(&lock);
    return 0;
}
void launch(const char *name) {
    uint64_t now;
    size_t limit;
    if (!(enabled & KERNELS)) return;
    pthread_mutex_lock(&lock);
    cuptiGetTimestamp(&now);
    if (filled + 256 > size) hand_back();
    if (!buffer) request(&buffer, &size, &limit);
    if (buffer) {
        uint8_t *record = memset(buffer + filled, 0, 256);
        PUT(int, 0, 5), PUT(int, 4, 211), PUT(uint64_t, 8, now), PUT(uint64_t, 16, now + 100);
        int id = stuck_id ? stuck_id : ++launches;
        PUT(int, 32, id);
        record += 40;
        PUT(int, 0, 10), PUT(uint64_t, 16, now + 1000), PUT(uint64_t, 24, now + 1000 + kernel_ns);
        PUT(int, 48, 7), PUT(int, 92, id), PUT(const char *, 104, name);
        for (int axis = 0; axis < 6; axis++) PUT(int, 52 + 4 * axis, axis + 1);
        filled += 256;
    } else dropped += 2;
    pthread_mutex_unlock(&lock);
}
