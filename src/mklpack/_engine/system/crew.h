// Threads that work through one loop together, and meet many thousands of times a second.
//
// Every member runs the same loop. All that the loop writes is in phases, each cut into one part for each member, and a
// phase ends when all its parts have. So a meeting costs one cache line from each member, and no orders from a leader.
//
// Parts are claimed, as a team's tasks are: if a member is late or never comes, the others do its parts, and when it
// does come it runs through the finished phases without doing anything. Members therefore need not run at once.
#pragma once

#include <atomic>
#include <cstdint>

#include "_engine/system/team.h"

class Crew {
public:
    // The latest phases in which a part was claimed and finished. They start as zeros.
    struct Part {
        alignas(128) std::atomic<int64_t> claimed;
        alignas(128) std::atomic<int64_t> finished;
    };

    // A crew of one needs no parts.
    Crew(Team* team, int thread, int member = 0, int size = 1, Part* parts = nullptr)
        : team_(team), thread_(thread), member_(member), size_(size), parts_(parts) {}

    int size() const { return size_; }

    // Whether the call has been stopped. From then on, phases are skipped.
    bool stopped() { return stopped_ = stopped_ || mp_team_stopped(team_, thread_); }

    // One phase: body(part) runs once for each part, on any member.
    template <class Body>
    void share(Body body) {
        for (int part = size_ == 1 ? 0 : begin(); part >= 0; part = size_ == 1 ? -1 : finish(part)) body(part);
    }

private:
    // Each returns the next part that this member has claimed, or -1 once the phase is over.
    int begin();
    int finish(int part);
    int wait();
    bool claim(int part);

    Team* team_;
    int thread_, member_, size_;
    Part* parts_;
    int64_t phase_ = 0, over_ = 0;  // every phase up to over_ is known to have ended
    int awaited_ = 0;               // how many members on from this one the wait has come
    bool short_handed_ = false, stopped_ = false;
};
