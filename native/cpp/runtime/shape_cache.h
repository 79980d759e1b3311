#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "runtime/dims.h"

namespace opweld {

// An LRU cache of a kernel's per-shape state. It is bounded, since nearly every request has a new shape.
template <class Entry>
class ShapeCache {
 public:
  template <class Make>
  Entry get(std::initializer_list<Dims> parts, Make&& make) const {
    std::vector<int64_t> key;
    for (const Dims& part : parts) {
      key.push_back(part.size());
      key.insert(key.end(), part.begin(), part.end());
    }
    {
      std::lock_guard lock(mutex_);
      for (auto item = entries_.begin(); item != entries_.end(); ++item)
        if (item->first == key) {
          entries_.splice(entries_.begin(), entries_, item);
          return item->second;
        }
    }
    Entry entry = make();
    std::lock_guard lock(mutex_);
    entries_.emplace_front(std::move(key), entry);
    if (entries_.size() > kCapacity) entries_.pop_back();
    return entry;
  }

 private:
  static constexpr size_t kCapacity = 32;
  mutable std::mutex mutex_;
  mutable std::list<std::pair<std::vector<int64_t>, Entry>> entries_;
};

}  // namespace opweld
