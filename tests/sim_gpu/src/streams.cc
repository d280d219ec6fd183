#include "streams.h"

#include <algorithm>
#include <cstring>
#include <pthread.h>
#include <sstream>
#include <thread>
#include <unistd.h>

constexpr Time LAUNCH_LATENCY = 4 * US, CONTEXT_TIME = 300 * MS;
constexpr size_t QUEUE_DEPTH = 1024;
constexpr int GLOBAL = 0, RELAXED = 2, REMEMBERED_FOR_KERNELS = 32;

thread_local int current_device, capture_mode;
static int64_t kernels_run;

static std::vector<int> visible_cards() {
    std::vector<int> cards;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    for (int card = 0; !mask && card < card_count(); card++) cards.push_back(card);
    std::istringstream entries(mask ? mask : "");
    for (std::string entry; getline(entries, entry, ',');) {
        int found = -1;
        for (int card = 0; card < card_count(); card++)
            if (entry == std::to_string(card) || entry == card_uuid(card)) found = card;
        if (found < 0) break;
        cards.push_back(found);
    }
    return cards;
}

Process &process() {
    static Process *one = [] {
        auto *made = new Process;
        made->cards = visible_cards();
        pthread_atfork(nullptr, nullptr, [] { new (&process().lock) std::recursive_mutex, process().forked = true; });
        return made;
    }();
    return *one;
}

void make_context(int device) {
    Process &self = process();
    if (self.has_context[device]) return;
    sleep_until(now() + CONTEXT_TIME);
    LOCKED;
    if (self.has_context[device]) return;
    for (auto &tenant : machine().cards[self.cards[device]].tenants)
        if (int last = tenant.pid; !is_alive(tenant) && tenant.pid.compare_exchange_strong(last, getpid())) {
            tenant.bytes = CONTEXT_BYTES, self.tenant[device] = &tenant;
            break;
        }
    self.default_stream[device] = new_stream(device);
    self.has_context[device] = true;
}

Stream *new_stream(int device) {
    LOCKED;
    return process().streams.emplace_back(new Stream{device});
}

Stream *stream_of(void *handle) {
    if (uintptr_t(handle) > 2) return static_cast<Stream *>(handle);
    make_context(current_device);
    return process().default_stream[current_device];
}

static bool advance() {
    LOCKED;
    bool blocked = false;
    for (bool moved = true; moved;) {
        moved = blocked = false;
        for (Stream *stream : process().streams)
            while (!stream->blocked.empty()) {
                auto &[queued, step] = stream->blocked.front();
                Time end = step(std::max(queued, stream->done));
                if (end == NOT_YET) {
                    blocked = true;
                    break;
                }
                stream->done = end, stream->blocked.pop_front(), moved = true;
            }
    }
    return blocked;
}

void enqueue(Stream *stream, Step step) {
    LOCKED;
    if (stream->capture) return;
    if (stream->blocked.empty())
        if (Time end = step(std::max(now(), stream->done)); end != NOT_YET) return void(stream->done = end);
    stream->blocked.emplace_back(now(), std::move(step));
    static std::atomic<bool> advancing;
    if (!advancing.exchange(true))  // peers must see this rank's arrivals while its own threads do something else
        std::thread([] {
            for (;; usleep(300)) {
                LOCKED;
                if (!advance()) return void(advancing = false);
            }
        }).detach();
}

// A launch blocks while the queue is full.
static void wait_for_room(Stream *stream) {
    Process &self = process();
    self.blocked_launches++;
    wait_for([&] {
        auto &ends = self.in_flight[stream->device];
        for (Time time = now(); !ends.empty() && ends.front() <= time;) ends.pop_front();
        if (ends.size() + stream->blocked.size() < QUEUE_DEPTH) return Time(0);
        return ends.empty() ? NOT_YET : ends.front();
    });
    self.blocked_launches--;
}

// People have seen a driver keep its lock during such a launch, so that the queries of other threads block too.
void wait_for_driver_lock() {
    static bool keeps_lock = setting("SIM_GPU_KEEPS_LOCK", 0);
    while (keeps_lock && process().blocked_launches) usleep(20);
}

void run(Stream *stream, Work work, Time length) {
    Process &self = process();
    int device = stream->device, index = self.cards[device];
    if (stream->capture) return void(stream->capture->length += length);
    wait_for_room(stream);
    enqueue(stream, [=, &self, earliest = now() + LAUNCH_LATENCY](Time start) {
        start = std::max(start, earliest);
        Time taken = length;
        if (work == KERNEL) {  // a card runs one kernel at a time, whichever stream or process it comes from
            auto &free_at = machine().cards[index].free_at;
            taken *= slowdown(index), kernels_run++;
            for (Time seen = free_at;
                 start = std::max(start, seen), !free_at.compare_exchange_weak(seen, start + taken);) {
            }
            spend(*self.tenant[device], start, start + taken);
        }
        spend(index, work, start, start + taken);
        self.in_flight[device].push_back(start + taken);
        return start + taken;
    });
    static bool blocking = setting("CUDA_LAUNCH_BLOCKING", 0);
    if (blocking) wait_for([=] { return end_of(stream); });
}

void launch(void *stream, double seconds) {
    static double scale = setting("SIM_GPU_SLOWER", 1);
    run(stream_of(stream), KERNEL, (2 * US + seconds * SECOND) * scale);
}

void wait_for(const std::function<Time()> &end) {
    for (;; sleep_until(now() + 300 * US)) {
        std::unique_lock<std::recursive_mutex> guard(process().lock);
        Time time = end();
        guard.unlock();
        if (time != NOT_YET) return sleep_until(time);
    }
}

Time end_of(Stream *stream) {
    LOCKED;
    return stream->blocked.empty() ? stream->done : NOT_YET;
}

// As on a card: a query or an allocation from any thread that is not in the relaxed mode ends a global capture.
bool breaks_a_capture() {
    LOCKED;
    if (capture_mode == RELAXED) return false;
    for (Stream *stream : process().streams)
        if (stream->capture && stream->capture->mode == GLOBAL && capture_mode == GLOBAL)
            return stream->capture->broken = true;
    return false;
}

struct Written {
    const char *address;
    std::string data;
    int64_t kernel;
};
static auto &written = *new std::deque<Written>;

void remember(const void *address, const void *data, size_t bytes) {
    if (bytes > SMALL * MAX_CARDS) return;
    while (!written.empty() && (written.size() > 512 || written.front().kernel + REMEMBERED_FOR_KERNELS < kernels_run))
        written.pop_front();
    written.push_back(
        {static_cast<const char *>(address), std::string(static_cast<const char *>(data), bytes), kernels_run});
}

void recall(void *data, const void *address, size_t bytes) {
    memset(data, 0, bytes);
    auto *wanted = static_cast<const char *>(address);
    for (auto &each : written) {
        auto *from = std::max(wanted, each.address), *to = std::min(wanted + bytes, each.address + each.data.size());
        if (from < to && each.kernel + REMEMBERED_FOR_KERNELS >= kernels_run)
            memcpy(static_cast<char *>(data) + (from - wanted), each.data.data() + (from - each.address), to - from);
    }
}
