// The books of PyTorch's CUDA caching allocator, for one stream. Addresses are only numbers: no memory is behind them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>

namespace segments {

constexpr size_t kMiB = 1 << 20;
using MayReserve = std::function<bool(size_t)>;  // whether the card and the cap allow this many more bytes
struct Span { size_t start, size; };

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
inline bool is_small(size_t size) { return size <= kMiB; }
inline size_t segment_size(size_t size) {
  return is_small(size) ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
}

// Free spans, which merge with their neighbours.
struct Gaps {
  std::map<size_t, size_t> by_start;
  std::set<std::pair<size_t, size_t>> by_size;

  void add(Span span) {
    if (!span.size) return;
    if (auto next = by_start.find(span.start + span.size); next != by_start.end()) span.size += remove(next->first).size;
    if (auto before = by_start.lower_bound(span.start); before != by_start.begin())
      if (--before; before->first + before->second == span.start) {
        const Span joined = remove(before->first);
        span = {joined.start, joined.size + span.size};
      }
    by_start[span.start] = span.size;
    by_size.emplace(span.size, span.start);
  }
  Span remove(size_t start) {
    const Span span{start, by_start.at(start)};
    by_start.erase(start);
    by_size.erase({span.size, start});
    return span;
  }
  // `part` must lie inside one gap.
  void cut(Span part) {
    const Span gap = remove(std::prev(by_start.upper_bound(part.start))->first);
    add({gap.start, part.start - gap.start});
    add({part.start + part.size, gap.start + gap.size - part.start - part.size});
  }
  std::optional<Span> best_fit(size_t size) const {
    auto found = by_size.lower_bound({size, 0});
    return found == by_size.end() ? std::nullopt : std::optional(Span{found->second, found->first});
  }
};

struct Pool {
  size_t reserved = 0;
  Gaps cached;  // reserved, and not in use

  virtual ~Pool() = default;
  virtual std::optional<Span> take(size_t size, const MayReserve& may_reserve) = 0;
  virtual void give_back(Span span) { cached.add(span); }
  virtual void empty_cache() = 0;
};

// The default: a segment is split among blocks, and goes back to the driver only when none of them is in use.
struct FixedPool final : Pool {
  std::map<size_t, size_t> segments;
  size_t next = 0;

  std::optional<Span> take(size_t size, const MayReserve& may_reserve) override {
    if (!cached.best_fit(size)) {
      const size_t whole = segment_size(size);
      if (!may_reserve(whole)) return std::nullopt;
      cached.add({next, segments[next] = whole});
      reserved += whole;
      next += whole + 1;  // not neighbours, so that they never merge
    }
    Span span = *cached.best_fit(size);
    if (is_small(size) || span.size - size > kMiB) span.size = size;
    cached.cut(span);
    return span;
  }
  void empty_cache() override {
    std::erase_if(segments, [&](const auto& segment) {
      const bool idle = cached.by_size.count({segment.second, segment.first});
      if (idle) reserved -= cached.remove(segment.first).size;
      return idle;
    });
  }
};

// expandable_segments:True: one range of addresses, whose pages are mapped as needed and unmapped when idle.
struct ExpandablePool final : Pool {
  const size_t page;
  std::set<size_t> mapped;
  Gaps unused;  // mapped or not

  explicit ExpandablePool(size_t page) : page(page) { unused.add({0, size_t(1) << 50}); }

  std::optional<Span> take(size_t size, const MayReserve& may_reserve) override {
    auto found = cached.best_fit(size);
    if (!found) {
      auto lowest = std::find_if(unused.by_start.begin(), unused.by_start.end(), [&](auto gap) { return gap.second >= size; });
      found = Span{lowest->first, size};
      std::set<size_t> needed;
      for (size_t at = found->start / page * page; at < found->start + size; at += page)
        if (!mapped.count(at)) needed.insert(at);
      // PyTorch holds a whole segment's size against the cap, however few pages it then maps.
      if (!may_reserve(std::max(needed.size() * page, segment_size(size)))) return std::nullopt;
      for (size_t at : needed) cached.add({at, page});
      reserved += needed.size() * page;
      mapped.merge(needed);
    }
    const Span span{found->start, size};
    cached.cut(span);
    unused.cut(span);
    return span;
  }
  void give_back(Span span) override {
    cached.add(span);
    unused.add(span);
  }
  void empty_cache() override {
    for (auto [start, size] : std::map(cached.by_start))
      for (size_t at = round_up(start, page); at + page <= start + size; at += page) {
        cached.cut({at, page});
        mapped.erase(at);
        reserved -= page;
      }
  }
};

struct Allocator {
  FixedPool fixed_small, fixed_large;
  ExpandablePool expandable_small{2 * kMiB}, expandable_large{20 * kMiB};
  Pool* const pools[4] = {&fixed_small, &fixed_large, &expandable_small, &expandable_large};

  Pool& pool_for(size_t size, bool expandable) { return *pools[2 * expandable + !is_small(size)]; }
  size_t reserved() const {
    size_t total = 0;
    for (auto* pool : pools) total += pool->reserved;
    return total;
  }
  void empty_cache() { for (auto* pool : pools) pool->empty_cache(); }
};

}  // namespace segments
