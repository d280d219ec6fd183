// NCCL: a collective holds its stream, and reads as busy, until every rank's stream has reached it.
#include <cstring>
#include <random>
#include <set>
#include <unistd.h>

#include "streams.h"

constexpr int INVALID_USAGE = 5, EVERY_RANK = -1, NO_RANK = -2;
constexpr size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

struct Id {
    uint64_t value;
    char rest[120];
};
struct Comm {
    Group *group;
    uint64_t id;
    int ranks, rank, device;
    int64_t issued = 0, received[MAX_CARDS] = {};
    bool aborted = false;
};
using P = void *;

static Comm *join(uint64_t id, int ranks, int rank, int device) {
    make_context(device);
    for (Group &group : machine().groups)
        if (uint64_t seen = 0; group.id.compare_exchange_strong(seen, id) || seen == id) {
            group.card_of_rank[rank] = process().cards[device] + 1;
            return new Comm{&group, id, ranks, rank, device};
        }
    abort();
}

static thread_local int grouped;
static thread_local std::vector<std::function<void()>> receives;  // queued after the sends of their group

static Time finish(int card, Time arrived, Time all_arrived, double traffic) {
    static double rate = setting("SIM_GPU_LINK_GBS", 200) * 1e9;
    Time end = all_arrived + 15 * US + traffic / rate * SECOND;
    machine().cards[card].waiting_since = 0;
    spend(card, PEER_WAIT, arrived, all_arrived), spend(card, TRAFFIC, all_arrived, end);
    return end;
}

// Only broadcasts and gathers move values, and only small ones: enough for DDP's checks and object collectives.
static int collective(Comm *comm, P handle, const void *from, P to, size_t bytes, double traffic, int source) {
    int64_t number = ++comm->issued;
    int card = process().cards[comm->device];
    enqueue(stream_of(handle), [=](Time start) {
        Arrival *arrivals = comm->group->arrivals[number % COLLECTIVES_KEPT], &mine = arrivals[comm->rank];
        if (mine.number != number) {
            if (bytes <= SMALL) recall(mine.data, from, bytes);
            mine.time = start, mine.number = number;
        }
        Time last = start;
        for (int rank = 0; rank < comm->ranks && !comm->aborted; rank++) {
            if (arrivals[rank].number < number) return machine().cards[card].waiting_since = start, NOT_YET;
            last = std::max(last, arrivals[rank].time);
        }
        for (int rank = 0; rank < comm->ranks && bytes <= SMALL; rank++)
            if (source == EVERY_RANK || source == rank)
                remember(static_cast<char *>(to) + (source == rank ? 0 : rank * bytes), arrivals[rank].data, bytes);
        return finish(card, start, last, traffic * (comm->ranks - 1) / comm->ranks);
    });
    return 0;
}

extern "C" {
int ncclGetUniqueId(Id *id) {
    std::random_device random;
    *id = {uint64_t(random()) << 32 | random() | 1};
    return 0;
}
int ncclCommInitRank(Comm **comm, int ranks, Id id, int rank) {
    *comm = join(id.value, ranks, rank, current_device);
    std::set<int> cards;
    for (int peer = 0; peer < ranks; peer++) {
        while (!(*comm)->group->card_of_rank[peer]) usleep(1000);
        cards.insert((*comm)->group->card_of_rank[peer]);
    }
    // Ranks that claim to be on different hosts may share a card.
    return int(cards.size()) == ranks || getenv("NCCL_HOSTID") ? 0 : INVALID_USAGE;
}
int ncclCommInitRankConfig(Comm **comm, int ranks, Id id, int rank) { return ncclCommInitRank(comm, ranks, id, rank); }
int ncclCommInitAll(Comm **comms, int count, const int *devices) {
    Id id;
    ncclGetUniqueId(&id);
    for (int rank = 0; rank < count; rank++) comms[rank] = join(id.value, count, rank, devices ? devices[rank] : rank);
    return 0;
}
int ncclCommSplit(Comm *parent, int color, int key, Comm **comm) {
    int64_t number = ++parent->issued;
    Arrival *arrivals = parent->group->arrivals[number % COLLECTIVES_KEPT];
    int mine[] = {color, key}, ranks = 0, rank = 0;
    memcpy(arrivals[parent->rank].data, mine, sizeof mine), arrivals[parent->rank].number = number;
    for (int peer = 0; peer < parent->ranks; peer++) {
        while (arrivals[peer].number < number) usleep(1000);
        auto *theirs = reinterpret_cast<int *>(arrivals[peer].data);
        if (theirs[0] == color) ranks++, rank += std::pair(theirs[1], peer) < std::pair(key, parent->rank);
    }
    *comm = color < 0 ? nullptr : join(parent->id * 31 + number * 1000003 + color, ranks, rank, parent->device);
    return 0;
}
int ncclCommAbort(Comm *comm) { return comm->aborted = true, 0; }
int ncclCommCount(Comm *comm, int *count) { return *count = comm->ranks, 0; }
int ncclCommUserRank(Comm *comm, int *rank) { return *rank = comm->rank, 0; }
int ncclCommGetAsyncError(Comm *, int *error) { return *error = 0; }
const char *ncclGetLastError(Comm *) { return "Duplicate GPU detected"; }
int ncclAllReduce(P from, P to, size_t n, int type, int, Comm *c, P s) {
    return collective(c, s, from, to, SMALL + 1, 2. * n * TYPE_BYTES[type], NO_RANK);
}
int ncclReduce(P from, P to, size_t n, int type, int, int, Comm *c, P s) {
    return collective(c, s, from, to, SMALL + 1, n * TYPE_BYTES[type], NO_RANK);
}
int ncclReduceScatter(P from, P to, size_t n, int type, int, Comm *c, P s) {
    return collective(c, s, from, to, SMALL + 1, n * TYPE_BYTES[type] * c->ranks, NO_RANK);
}
int ncclAlltoAll(P from, P to, size_t n, int type, Comm *c, P s) {
    return ncclReduceScatter(from, to, n, type, 0, c, s);
}
int ncclAllGather(P from, P to, size_t n, int type, Comm *c, P s) {
    return collective(c, s, from, to, n * TYPE_BYTES[type], n * TYPE_BYTES[type] * c->ranks, EVERY_RANK);
}
int ncclBroadcast(P from, P to, size_t n, int type, int root, Comm *c, P s) {
    return collective(c, s, from, to, n * TYPE_BYTES[type], n * TYPE_BYTES[type], root);
}
int ncclBcast(P data, size_t n, int type, int root, Comm *c, P s) {
    return ncclBroadcast(data, data, n, type, root, c, s);
}
int ncclGroupStart() { return grouped++, 0; }
int ncclGroupEnd() {
    if (--grouped) return 0;
    for (auto &receive : receives) receive();
    return receives.clear(), 0;
}

// A send never waits, and no values move.
int ncclSend(P, size_t, int, int peer, Comm *c, P s) {
    auto &link = c->group->links[c->rank][peer];
    enqueue(stream_of(s),
            [&link](Time start) { return link.times[link.sent % COLLECTIVES_KEPT] = start, link.sent++, start; });
    return 0;
}
int ncclRecv(P, size_t n, int type, int peer, Comm *c, P s) {
    auto &link = c->group->links[peer][c->rank];
    int card = process().cards[c->device];
    ncclGroupStart();
    receives.push_back([=, &link, number = c->received[peer]++] {
        enqueue(stream_of(s), [=, &link](Time start) {
            if (link.sent <= number && !c->aborted) return machine().cards[card].waiting_since = start, NOT_YET;
            return finish(card, start, std::max(start, link.times[number % COLLECTIVES_KEPT]), n * TYPE_BYTES[type]);
        });
    });
    return ncclGroupEnd();
}
}
