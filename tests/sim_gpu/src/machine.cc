#include "machine.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

Machine &machine() {
    static Machine *shared = [] {
        int file = open(getenv("SIM_GPU_STATE"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (file < 0 || ftruncate(file, sizeof(Machine))) perror("the simulated GPU"), abort();
        auto *mapped =
            static_cast<Machine *>(mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
        close(file);
        Time never = 0;
        mapped->started.compare_exchange_strong(never, now());
        mapped->card_stride = sizeof(Card);
        return mapped;
    }();
    return *shared;
}

Time now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

// CUDA spins while it waits. By default this sleeps, to leave a small machine's cores to the other ranks.
bool spins() {
    static bool wanted = setting("SIM_GPU_SPINS", 0);
    return wanted;
}

void sleep_until(Time end) {
    for (Time left; (left = end - now()) > 0;)
        if (left > 150 * US && !spins()) usleep((left - 100 * US) / US);
}

double setting(const char *name, double fallback) { return getenv(name) ? atof(getenv(name)) : fallback; }
int card_count() {
    static int count = setting("SIM_GPUS", 1);
    return count;
}
size_t card_bytes() { return setting("SIM_GPU_MIB", 81920) * MIB; }

bool is_alive(const Tenant &tenant) { return tenant.pid && kill(tenant.pid, 0) == 0; }

size_t bytes_in_use(int card) {
    size_t total = 0;
    for (auto &tenant : machine().cards[card].tenants)
        if (is_alive(tenant)) total += tenant.bytes;
    return total;
}

double slowdown(int card) {
    static int hot = setting("SIM_GPU_HOT", -1);
    return card == hot ? 2 : 1;
}
std::string card_uuid(int card) { return "GPU-5117ed00-0000-0000-0000-00000000000" + std::to_string(card); }

void spend(int card, Work work, Time from, Time to) {
    from -= machine().started, to -= machine().started;
    for (Time bin = from / MS; bin * MS < to && bin < BINS; bin++)
        __atomic_fetch_add(&machine().cards[card].spent[bin][work],
                           std::min(to, (bin + 1) * MS) - std::max(from, bin * MS), __ATOMIC_RELAXED);
}

void spend(Tenant &tenant, Time from, Time to) {
    from -= machine().started, to -= machine().started;
    for (Time period = from / NVML_PERIOD; period * NVML_PERIOD < std::min(to, BINS * MS); period++)
        tenant.busy[period] += std::min(to, (period + 1) * NVML_PERIOD) - std::max(from, period * NVML_PERIOD);
}

double busy_share(int index, Time from, Time to) {
    Card &card = machine().cards[index];
    Time started = machine().started, waiting = card.waiting_since, busy = 0;
    for (Time bin = std::max<Time>(from - started, 0) / MS; bin < (to - started) / MS && bin < BINS; bin++) {
        Time spent = waiting && started + bin * MS >= waiting ? MS : 0;
        for (uint32_t each : card.spent[bin]) spent += each;
        busy += std::min(spent, MS);
    }
    return double(busy) / (to - from);
}
