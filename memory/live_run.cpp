#include "memory/live_run.h"

#include <algorithm>
#include <future>
#include <set>

namespace memplan {
namespace {

constexpr std::size_t kEventsBetweenCuts = 1'000'000;
// With these, an excerpt has enough steps in a row to show a leak.
constexpr std::size_t kStretchesInARow = 10;
constexpr std::size_t kReservingStretches = 24;

void raise_peaks(MemoryStats& peaks, const MemoryStats& latest) {
  for (const auto gauge : {&MemoryStats::requested, &MemoryStats::allocated, &MemoryStats::active,
                           &MemoryStats::reserved}) {
    peaks.*gauge = {(latest.*gauge).current, std::max((peaks.*gauge).peak, (latest.*gauge).peak)};
  }
  peaks.retries = latest.retries;
}

}  // namespace

LiveRun::LiveRun(const AllocatorConfig& config, const Limits& limits)
    : limited_(options_for(config, limits)),
      unlimited_({.config = config, .obey_script_cap = false}),
      worse_(doubts_about(config, limits).worse),
      better_(doubts_about(config, limits).better),
      other_addresses_(doubts_about(config, limits).other_addresses) {}

std::optional<Failure> LiveRun::advance(const Trace& trace) {
  if (limited_.failure()) return std::nullopt;
  limited_.advance(trace);
  return limited_.failure();
}

void LiveRun::collect_peaks(const Trace& trace) {
  advance(trace);
  if (const auto& failure = limited_.failure()) {
    if (!failing_) {
      failing_ = stretches_.size();
      raise_peaks(stretch_peaks_, limited_.stats());
      unlimited_.advance(trace, failure->event);
      raise_peaks(unlimited_peaks_, unlimited_.stats());
      unlimited_.reset_peaks();
    }
    unlimited_.advance(trace);
    raise_peaks(unlimited_peaks_, unlimited_.stats());
  }
  raise_peaks(limited_peaks_, limited_.stats());
  raise_peaks(script_peaks_, current().stats());
  raise_peaks(stretch_peaks_, current().stats());
  current().reset_peaks();
}

MemoryStats LiveRun::stats(const Trace& trace) {
  collect_peaks(trace);
  return script_peaks_;
}

void LiveRun::reset_peaks(const Trace& trace) {
  collect_peaks(trace);
  script_peaks_ = {};
}

void LiveRun::end_stretch(const Trace& trace, const std::string& phase, std::int64_t step) {
  collect_peaks(trace);
  const MemoryStats peaks = std::exchange(stretch_peaks_, {});
  const auto index = static_cast<std::size_t>(std::ranges::find(phases_, phase, &PhasePeak::name) -
                                              phases_.begin());
  if (index == phases_.size()) {
    phases_.push_back({.name = phase, .step = step});
    phase_records_.push_back(stretches_.size());
  }
  PhasePeak& record = phases_[index];
  record.reserved = std::max(record.reserved, peaks.reserved.peak);
  if (peaks.allocated.peak > record.allocated) {
    record.allocated = peaks.allocated.peak;
    record.step = step;
    phase_records_[index] = stretches_.size();
  }
  if (peaks.reserved.peak > most_reserved_) {
    most_reserved_ = peaks.reserved.peak;
    reserving_.push_back(stretches_.size());
    if (reserving_.size() > kReservingStretches) reserving_.pop_front();
  }
  stretches_.emplace_back(std::exchange(stretch_begin_, trace.events.size()), trace.events.size());
}

bool LiveRun::is_worth_shortening(const Trace& trace) const {
  return trace.events.size() > 2 * events_kept_ + kEventsBetweenCuts;
}

std::vector<std::size_t> LiveRun::stretches_to_keep() const {
  std::set<std::size_t> kept(reserving_.begin(), reserving_.end());
  std::vector<std::size_t> ends = phase_records_;
  ends.insert(ends.end(), {kStretchesInARow - 1, stretches_.size() - 1, failing_.value_or(0)});
  for (const std::size_t last : ends) {
    for (std::size_t back = 0; back < kStretchesInARow; ++back) {
      if (back <= last && last - back < stretches_.size()) kept.insert(last - back);
    }
  }
  std::erase_if(kept, [&](std::size_t i) { return stretches_[i].first == stretches_[i].second; });
  return {kept.begin(), kept.end()};
}

Renumbering LiveRun::shorten(Trace& trace) {
  collect_peaks(trace);
  const std::array replays{&limited_, &unlimited_, &worse_, &better_, &other_addresses_};
  std::vector<std::future<void>> catching_up;
  catching_up.reserve(replays.size());
  for (Replay* replay : replays) {
    catching_up.push_back(std::async([replay, &trace] { replay->advance(trace); }));
  }
  for (std::future<void>& each : catching_up) each.get();

  const std::vector<std::size_t> kept = stretches_to_keep();
  std::vector<EventRange> ranges;
  ranges.reserve(kept.size() + 1);
  for (const std::size_t number : kept) ranges.push_back(stretches_[number]);
  ranges.emplace_back(stretch_begin_, trace.events.size());
  Renumbering renumbering = keep_only(trace, ranges);

  std::ranges::fill(stretches_, EventRange{});
  for (std::size_t i = 0; i < kept.size(); ++i) stretches_[kept[i]] = renumbering.ranges[i];
  stretch_begin_ = renumbering.ranges.back().first;
  events_kept_ = trace.events.size();
  for (Replay* replay : replays) replay->renumber(renumbering.allocations, trace);
  return renumbering;
}

RunOutcome LiveRun::outcome(const Trace& trace) {
  collect_peaks(trace);
  const bool fails = limited_.failure().has_value();
  Replay& opposite = fails ? better_ : worse_;
  for (Replay* replay : {&unlimited_, &opposite, &other_addresses_}) replay->advance(trace);
  raise_peaks(unlimited_peaks_, unlimited_.stats());
  return {verdict_of(limited_, opposite, other_addresses_), limited_peaks_,
          fails ? unlimited_peaks_ : limited_peaks_, limited_.failure()};
}

}  // namespace memplan
