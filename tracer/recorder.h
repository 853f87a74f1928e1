#pragma once

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "core/tables.h"
#include "ops/op_time.h"

namespace memplan::tracer {

// Builds the Trace. Any thread may call it; it never calls out while it holds its lock.
class Recorder {
 public:
  // An allocation of one particular trace.
  struct Ticket {
    AllocationId id = 0;
    std::uint32_t trace = 0;  // 0: not recorded
  };

  // Keeps texts and sites, so that their ids stay valid wherever they are cached.
  void restart(std::string gpu, TorchVersion torch);

  TextId intern(std::string_view text);
  SiteId intern(const Site& site);
  Site site(SiteId id);

  Ticket allocate(const Allocation& allocation);
  void free(Ticket ticket, SiteId site) noexcept;
  void record_stream(Ticket ticket, StreamId stream, SiteId site);
  void label(Ticket ticket, Category category, TextId name);
  // For the kinds of event that name no allocation.
  void mark(EventKind kind, std::int64_t value = 0);
  void add_op(SiteId site, Provenance provenance, OpTime time, std::span<const Ticket> operands);

  // Each statement is kept once, with the line of the first site that gave one.
  void assume(const std::string& statement, SiteId site = 0);
  // Names `subject` in a list that follows `statement`.
  void assume_of(const std::string& statement, const std::string& subject);

  // Refuses every later allocation and op, in a process whose trace nobody would read. Call it only
  // while no other thread records.
  void close(std::string cause_and_remedy) { closed_because_ = std::move(cause_and_remedy); }

  Trace snapshot();

  template <class Read>
  auto read(const Read& read) {
    const std::scoped_lock lock(mutex_);
    return read(static_cast<const Trace&>(trace_));
  }

  std::mutex& mutex() { return mutex_; }

 private:
  std::mutex mutex_;
  Trace trace_;
  std::uint32_t trace_number_ = 0;
  Tables tables_{trace_};
  std::map<std::string, std::string> assumptions_;  // statement, and what follows it
  std::string closed_because_;
};

// Never destroyed, because tensors may be freed while the process exits.
Recorder& recorder();

}  // namespace memplan::tracer
