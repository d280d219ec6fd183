// One process's view of CUDA: its devices, contexts, streams and events. Work takes time and computes nothing.
#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "machine.h"

constexpr Time NOT_YET = INT64_MAX;
constexpr double MEMORY_RATE = 2.5e12;  // bytes a second

// Given the time at which it may start, a step returns the time at which it ends, or NOT_YET if a peer must act first.
using Step = std::function<Time(Time)>;

struct Capture {
    int mode;
    unsigned long long id;
    Time length = 0;
    bool broken = false;
};

struct Stream {
    int device;
    Time done = 0;
    std::deque<std::pair<Time, Step>> blocked;  // each with the time at which it was queued
    std::shared_ptr<Capture> capture;
};

struct Event {
    std::shared_ptr<Time> time;
    std::shared_ptr<Capture> capture;
};

struct Process {
    std::recursive_mutex lock;
    std::vector<int> cards;  // by CUDA index
    std::vector<Stream *> streams;
    Stream *default_stream[MAX_CARDS] = {};
    std::atomic<bool> has_context[MAX_CARDS] = {};
    std::deque<Time> in_flight[MAX_CARDS];
    Tenant *tenant[MAX_CARDS] = {};
    std::atomic<int> blocked_launches = 0;
    bool forked = false;
};

#define LOCKED std::lock_guard<std::recursive_mutex> guard(process().lock)

extern thread_local int current_device, capture_mode;
Process &process();  // reads CUDA_VISIBLE_DEVICES, once
void make_context(int device);
Stream *new_stream(int device);
Stream *stream_of(void *handle);
void enqueue(Stream *, Step);
void run(Stream *, Work, Time length);
void launch(void *stream, double seconds);
void wait_for(const std::function<Time()> &end);
Time end_of(Stream *);
bool breaks_a_capture();
void wait_for_driver_lock();

// Device memory is address space only. Small copies are remembered for a while; all else reads as zero.
void remember(const void *device_address, const void *data, size_t bytes);
void recall(void *data, const void *device_address, size_t bytes);
