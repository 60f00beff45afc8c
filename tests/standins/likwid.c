/* Stands in for liblikwid, for what the real one cannot be made to do here: two sockets of two
   cores of two threads, crashes and leaks. Each counter reads 1 + the thread's index, unless the
   set names the event CRASH, LEAK or ZERO. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static unsigned threads[8][6];
static struct { unsigned counts[7]; void *threads; } topology = {{8}, threads};
static struct { char head[56]; char *short_name; } info = {"", "zen3"};
static char request[1000], *counters[16];
static int events, zero[16];
char *volatile leaked;

int topology_init(void) {
    for (unsigned cpu = 0; cpu < 8; cpu++)
        memcpy(threads[cpu], (unsigned[]){cpu / 4, cpu % 2, cpu / 2 % 2, cpu, 0, 1}, 24);
    return 0;
}
void *get_cpuTopology(void) { return &topology; }
void *get_cpuInfo(void) { return &info; }
void timer_init(void) {}
unsigned long timer_getCycleClock(void) { return 2000000000; }
void HPMmode(int mode) {}
int perfmon_init(int count, int *cpus) { return 0; }
int perfmon_addEventSet(char *given) {
    if (strstr(given, "CRASH")) raise(SIGSEGV);
    if (strstr(given, "LEAK")) memset(leaked = malloc(140 << 20), 1, 140 << 20);
    events = 0;
    for (char *one = strtok(strcpy(request, given), ","); one; one = strtok(NULL, ",")) {
        zero[events] = !strncmp(one, "ZERO", 4);
        counters[events++] = strchr(one, ':') + 1;
    }
    return 0;
}
int perfmon_setupCounters(int group) { return 0; }
int perfmon_startCounters(void) { return 0; }
int perfmon_readCounters(void) { return 0; }
int perfmon_stopCounters(void) { return 0; }
void perfmon_finalize(void) {}
int perfmon_getNumberOfEvents(int group) { return events; }
char *perfmon_getCounterName(int group, int event) { return counters[event]; }
double perfmon_getLastResult(int group, int event, int thread) { return zero[event] ? 0 : thread + 1; }
double perfmon_getLastTimeOfGroup(int group) { return 0.5; }
