/* Preloaded, it shifts this process's wall clock by the seconds in the file $CLOCK_STEP. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    if (!status && clock == CLOCK_REALTIME) {
        int64_t step = 0;
        int file = open(getenv("CLOCK_STEP"), O_RDONLY | O_CLOEXEC);
        if (read(file, &step, sizeof step) > 0) now->tv_sec += step;
        close(file);
    }
    return status;
}
