#include "runtime/stitching_arena.h"

#include <string>

#include "core/errors.h"
#include "runtime/memory.h"

namespace memplan::runtime {
namespace {

constexpr Bytes kStitchedPage = StitchingAllocator::kPage;
// Windows take addresses and page tables, so they may span only this many times the pool.
constexpr std::size_t kWindowsPerPool = 32;

Bytes bytes_of_pages(std::size_t count) { return static_cast<Bytes>(count) * kStitchedPage; }

Bytes whole_pages_in(Device& device, Bytes capacity) {
  check_size(capacity);
  if (kStitchedPage % device.granularity() != 0) {
    throw Unsupported("the arena needs pages of 2 MiB, which this device cannot map");
  }
  return std::max(kStitchedPage, capacity / kStitchedPage * kStitchedPage);
}

}  // namespace

StitchingArena::StitchingArena(Device& device, Bytes capacity)
    : device_(device),
      capacity_(whole_pages_in(device, capacity)),
      base_(device.reserve_addresses(capacity_)),
      model_(capacity_) {}

StitchingArena::~StitchingArena() {
  without_throwing([this] {
    for (const auto& [data, block] : std::exchange(blocks_, {})) model_.free(block.handle);
    trim();
    device_.free_addresses(base_, capacity_);
  });
}

std::byte* StitchingArena::allocate(Bytes bytes, StreamHandle stream) {
  if (bytes == 0) return nullptr;
  const std::scoped_lock lock(mutex_);
  const MemoryStats before = model_.stats();
  const bool is_possible = bytes > 0 && bytes <= capacity_;
  const auto handle = is_possible ? model_.allocate(bytes, 0, {}) : std::nullopt;
  if (!handle) {
    throw OutOfMemory("the arena has no room for " + std::to_string(bytes) +
                      " bytes: " + std::to_string(before.allocated.current) + " of " +
                      std::to_string(std::min(model_.cap(), capacity_)) + " are in use");
  }
  try {
    match_pages();
    std::byte* data = data_of(*handle);
    await_frees(stream);
    blocks_[data] = {*handle, {stream}};
    return data;
  } catch (const OutOfMemory&) {
    // The card is full before the cap is reached.
    model_.free(*handle);
    model_.empty_cache();
    match_pages();
    throw;
  }
}

void StitchingArena::record_stream(std::byte* data, StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  const auto found = blocks_.find(data);
  if (found == blocks_.end()) return;
  std::vector<StreamHandle>& streams = found->second.streams;
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

void StitchingArena::free(std::byte* data) {
  if (data == nullptr) return;
  const std::scoped_lock lock(mutex_);
  const auto found = blocks_.extract(data);
  if (found.empty()) throw BadInput("that memory is not the arena's");
  model_.free(found.mapped().handle);
  for (StreamHandle stream : found.mapped().streams) {
    if (!frees_.contains(stream)) frees_.emplace(stream, Frees{Event(device_), 0, {}});
    Frees& frees = frees_.at(stream);
    ++frees.count;
    // Another stream may be gone by the time that one waits for it. The default stream stays, and
    // has most of the frees, so its event is recorded only when it is needed.
    if (stream != nullptr) frees.after_latest.record(Stream::view(device_, stream));
  }
}

void StitchingArena::await_frees(StreamHandle stream) {
  for (auto& [other, frees] : frees_) {
    if (other == stream || std::exchange(frees.awaited_by[stream], frees.count) == frees.count)
      continue;
    if (other == nullptr) frees.after_latest.record(Stream::view(device_));
    Stream::view(device_, stream).wait(frees.after_latest);
  }
}

std::byte* StitchingArena::data_of(Allocator::Handle handle) {
  const StitchingAllocator::Pieces& pieces = model_.pieces(handle);
  if (pieces.size() == 1) return base_ + pieces[0].first;
  PageNumbers numbers;
  for (const auto& [address, size] : pieces) {
    for (Address at = address; at < address + size; at += kStitchedPage) {
      numbers.push_back(static_cast<std::size_t>(at / kStitchedPage));
    }
  }
  const auto known = windows_.find(numbers);
  return known != windows_.end() ? known->second : open_window(numbers);
}

std::byte* StitchingArena::open_window(const PageNumbers& numbers) {
  if (pages_in_windows_ > kWindowsPerPool * pages_.size()) close_idle_windows();
  std::vector<PageHandle> pages;
  for (const std::size_t number : numbers) pages.push_back(pages_[number]);
  std::byte* window = device_.reserve_addresses(bytes_of_pages(pages.size()));
  try {
    device_.map_pages(window, pages, kStitchedPage);
  } catch (const Error&) {
    device_.free_addresses(window, bytes_of_pages(pages.size()));
    throw;
  }
  pages_in_windows_ += pages.size();
  pages_stitched_ += std::ssize(pages);
  return windows_[numbers] = window;
}

void StitchingArena::close_idle_windows() {
  device_.synchronize();
  std::erase_if(windows_, [this](const auto& entry) {
    const auto& [numbers, window] = entry;
    if (blocks_.contains(window)) return false;
    unmap(window, numbers.size());
    device_.free_addresses(window, bytes_of_pages(numbers.size()));
    pages_in_windows_ -= numbers.size();
    return true;
  });
}

void StitchingArena::unmap(std::byte* address, std::size_t pages) {
  for (std::size_t page = 0; page < pages; ++page) {
    device_.unmap(address + bytes_of_pages(page), kStitchedPage);
  }
}

void StitchingArena::match_pages() {
  const auto wanted = static_cast<std::size_t>(model_.stats().reserved.current / kStitchedPage);
  const std::size_t had = pages_.size();
  const auto release_above = [this](std::size_t kept) {
    for (; pages_.size() > kept; pages_.pop_back())
      device_.release_page(pages_.back(), kStitchedPage);
  };
  if (wanted < had) {
    close_idle_windows();
    unmap(base_ + bytes_of_pages(wanted), had - wanted);
    release_above(wanted);
  } else if (wanted > had) {
    try {
      while (pages_.size() < wanted) pages_.push_back(device_.create_page(kStitchedPage));
      device_.map_pages(base_ + bytes_of_pages(had), std::span(pages_).subspan(had), kStitchedPage);
    } catch (const Error&) {
      release_above(had);
      throw;
    }
  }
}

void StitchingArena::trim() {
  const std::scoped_lock lock(mutex_);
  model_.empty_cache();
  match_pages();
}

void StitchingArena::set_cap(Bytes cap) {
  const std::scoped_lock lock(mutex_);
  model_.set_cap(cap);
}

void StitchingArena::reset_peaks() {
  const std::scoped_lock lock(mutex_);
  model_.reset_peaks();
}

MemoryStats StitchingArena::stats() {
  const std::scoped_lock lock(mutex_);
  return model_.stats();
}

std::int64_t StitchingArena::pages_stitched() {
  const std::scoped_lock lock(mutex_);
  return pages_stitched_;
}

}  // namespace memplan::runtime
