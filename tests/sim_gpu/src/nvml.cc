// NVML, read from the same account. Utilization is for whole periods of 200 ms, as on a card.
#include <cstring>
#include <ctime>

#include "machine.h"

constexpr int INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, SAMPLES_KEPT = 70;
constexpr uint64_t IDLE = 0x1, THERMAL_SLOWDOWN = 0x20 | 0x40;

using Device = intptr_t;  // the card's index plus one
struct ProcessInfo {
    unsigned pid;
    uint64_t bytes;
    unsigned instance, compute_instance;
};
struct Sample {
    uint64_t stamp, value;
};
struct ProcessSample {
    unsigned pid;
    uint64_t stamp;
    unsigned percent, memory, encoder, decoder;
};
struct MemoryV2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};

static Time last_tick() { return machine().started + (now() - machine().started) / NVML_PERIOD * NVML_PERIOD; }
static unsigned percent(Device device, Time tick) { return 100 * busy_share(device - 1, tick - NVML_PERIOD, tick) + 0.5; }
static int say(char *out, const std::string &text) { return strcpy(out, text.c_str()), 0; }

static Time wall_offset() {
    timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    static Time offset = wall.tv_sec * SECOND + wall.tv_nsec - now();
    return offset;
}

extern "C" {
int nvmlInit_v2() { return machine(), 0; }
int nvmlInit() { return nvmlInit_v2(); }
int nvmlInitWithFlags() { return nvmlInit_v2(); }
const char *nvmlErrorString(int) { return "Not Supported"; }
int nvmlSystemGetDriverVersion(char *text) { return say(text, "580.0-simulated"); }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 13000, 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = card_count(), 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, Device *device) {
    return *device = index + 1, index < card_count() ? 0 : INVALID_ARGUMENT;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device *device) {
    return *device = strtol(strchr(id, ':') + 1, nullptr, 16) + 1, 0;
}
int nvmlDeviceGetUUID(Device device, char *text) { return say(text, card_uuid(device - 1)); }
int nvmlDeviceGetName(Device, char *text) { return say(text, "Simulated GPU"); }
int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *m) {
    m->total = card_bytes(), m->reserved = RESERVED_BYTES, m->used = bytes_in_use(device - 1),
    m->free = m->total - m->reserved - m->used;
    return 0;
}
int nvmlDeviceGetMemoryInfo(Device device, uint64_t *m) {
    return m[0] = card_bytes(), m[2] = bytes_in_use(device - 1) + RESERVED_BYTES, m[1] = m[0] - m[2], 0;
}
int nvmlDeviceGetUtilizationRates(Device device, unsigned *rates) {
    return rates[0] = percent(device, last_tick()), rates[1] = rates[0] / 2, 0;
}
int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
    return *milliwatts = 70000 + 5000 * percent(device, last_tick()), 0;
}
int nvmlDeviceGetPowerManagementLimit(Device, unsigned *milliwatts) { return *milliwatts = 700000, 0; }
int nvmlDeviceGetTemperature(Device device, int, unsigned *degrees) {
    return *degrees = slowdown(device - 1) > 1 ? 90 : 50, 0;
}
int nvmlDeviceGetClockInfo(Device device, int, unsigned *mhz) { return *mhz = 1980 / slowdown(device - 1), 0; }
int nvmlDeviceGetMaxClockInfo(Device, int, unsigned *mhz) { return *mhz = 1980, 0; }
int nvmlDeviceGetCurrentClocksEventReasons(Device device, uint64_t *bits) {
    return *bits = !percent(device, last_tick()) ? IDLE : slowdown(device - 1) > 1 ? THERMAL_SLOWDOWN : 0, 0;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, uint64_t *bits) {
    return nvmlDeviceGetCurrentClocksEventReasons(device, bits);
}
int nvmlDeviceGetSamples(Device device, int, uint64_t since, int *type, unsigned *count, Sample *samples) {
    unsigned found = 0;
    for (Time last = last_tick(), tick = last - (SAMPLES_KEPT - 1) * NVML_PERIOD; tick <= last; tick += NVML_PERIOD)
        if (uint64_t stamp = (tick + wall_offset()) / US;
            tick > machine().started && stamp > since && (!samples || found < *count)) {
            if (samples) samples[found] = {stamp, percent(device, tick)};
            found++;
        }
    *type = 1, *count = found;
    return found ? 0 : NOT_FOUND;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, ProcessInfo *out) {
    unsigned room = *count;
    *count = 0;
    for (auto &tenant : machine().cards[device - 1].tenants)
        if (is_alive(tenant) && (*count)++ < room)
            out[*count - 1] = {unsigned(tenant.pid), tenant.bytes, ~0u, ~0u};
    return *count > room ? INSUFFICIENT_SIZE : 0;
}
// PyTorch asks this for its out-of-memory message.
int nvmlDeviceGetComputeRunningProcesses(Device, unsigned *count) { return *count = 0; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device, unsigned *count) { return *count = 0; }
// As on a card, a process that ran nothing in the last period has no sample.
int nvmlDeviceGetProcessUtilization(Device device, ProcessSample *samples, unsigned *count, uint64_t since) {
    Time tick = last_tick(), period = (tick - machine().started) / NVML_PERIOD - 1;
    uint64_t stamp = (tick + wall_offset()) / US;
    if (period < 0 || stamp <= since) return NOT_FOUND;
    if (!samples) return *count = MAX_TENANTS, INSUFFICIENT_SIZE;
    *count = 0;
    for (auto &tenant : machine().cards[device - 1].tenants)
        if (is_alive(tenant) && tenant.busy[period])
            samples[(*count)++] = {unsigned(tenant.pid), stamp, unsigned(100 * Time(tenant.busy[period]) / NVML_PERIOD)};
    return *count ? 0 : NOT_FOUND;
}
#define LACKS(name) \
    int name() { return NOT_SUPPORTED; }
LACKS(nvmlSystemGetProcessName)
LACKS(nvmlDeviceGetMigMode)
LACKS(nvmlGpmQueryDeviceSupport)
LACKS(nvmlDeviceGetNvLinkRemoteDeviceType)
LACKS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
LACKS(nvmlDeviceGetGpuFabricInfoV)
}
