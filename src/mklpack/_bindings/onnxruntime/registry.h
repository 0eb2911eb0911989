// Objects that nodes share while any of them lives, found by a key. It is used only while a session is being made.
#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace operators {

// The library's one lock. It is held only to look something up, and a fork waits for it.
std::mutex& library_mutex();

template <class Key, class Shared>
class Registry {
public:
    // `make` returns a smart pointer. It is slow, so two threads may both call it; then one result is dropped.
    template <class Make>
    std::shared_ptr<Shared> find_or_make(const Key& key, Make make) {
        if (std::shared_ptr<Shared> found = find_or_add(key, nullptr)) return found;
        return find_or_add(key, make());
    }

private:
    std::shared_ptr<Shared> find_or_add(const Key& key, const std::shared_ptr<Shared>& made) {
        const std::lock_guard<std::mutex> lock(library_mutex());
        if (std::shared_ptr<Shared> found = entries_[key].lock()) return found;
        for (auto entry = entries_.begin(); entry != entries_.end();)
            entry = entry->second.expired() ? entries_.erase(entry) : std::next(entry);
        entries_[key] = made;
        return made;
    }

    std::map<Key, std::weak_ptr<Shared>> entries_;
};

}  // namespace operators
