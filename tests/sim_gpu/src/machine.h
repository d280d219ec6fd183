// The simulated machine: one file that every process of a job maps. Times are CLOCK_MONOTONIC nanoseconds.
#pragma once
#include <atomic>
#include <cstdint>
#include <string>

using Time = int64_t;
constexpr Time US = 1000, MS = 1000 * US, SECOND = 1000 * MS, NVML_PERIOD = 200 * MS;
constexpr int MAX_CARDS = 8, MAX_TENANTS = 32, MAX_GROUPS = 64, COLLECTIVES_KEPT = 64;
constexpr int BINS = 3600 * 1000;  // of a millisecond each
constexpr size_t MIB = 1 << 20, CONTEXT_BYTES = 526 * MIB, RESERVED_BYTES = 615 * MIB, SMALL = 16384;

enum Work { KERNEL, COPY, TRAFFIC, PEER_WAIT, WORK_KINDS };

// A process that has a context on a card.
struct Tenant {
    std::atomic<int> pid;
    std::atomic<size_t> bytes;
    uint32_t busy[BINS * MS / NVML_PERIOD];  // with its kernels, in each of NVML's periods
};

struct Card {
    uint32_t spent[BINS][WORK_KINDS];  // first, so that truth.py finds it
    std::atomic<Time> free_at, waiting_since;
    Tenant tenants[MAX_TENANTS];
};

struct Arrival {
    std::atomic<int64_t> number;
    Time time;
    char data[SMALL];
};

struct Group {
    std::atomic<uint64_t> id;
    std::atomic<int> card_of_rank[MAX_CARDS];  // plus one
    Arrival arrivals[COLLECTIVES_KEPT][MAX_CARDS];
    struct {
        std::atomic<int64_t> sent;
        Time times[COLLECTIVES_KEPT];
    } links[MAX_CARDS][MAX_CARDS];  // from, to
};

struct Machine {
    std::atomic<Time> started;
    int64_t card_stride;
    Card cards[MAX_CARDS];
    Group groups[MAX_GROUPS];
};

Machine &machine();
Time now();
void sleep_until(Time);
bool spins();
double setting(const char *name, double fallback);
int card_count();
size_t card_bytes();
bool is_alive(const Tenant &);
size_t bytes_in_use(int card);
double slowdown(int card);
std::string card_uuid(int card);
void spend(int card, Work, Time from, Time to);
void spend(Tenant &, Time from, Time to);
double busy_share(int card, Time from, Time to);
