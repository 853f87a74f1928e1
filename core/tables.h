// Fills a trace's tables of texts and sites without duplicates.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "core/trace.h"

namespace memplan {

// intern() returns the id of a text or site, and adds it if it is new. The trace must start with
// none of its own.
class Tables {
 public:
  explicit Tables(Trace& trace) : trace_(trace) {}

  TextId intern(std::string_view text) {
    const auto [entry, added] = texts_.try_emplace(std::string(text), trace_.texts.size());
    if (added) trace_.texts.emplace_back(text);
    return entry->second;
  }

  SiteId intern(const Site& site) {
    const auto [entry, added] = sites_.try_emplace(site, trace_.sites.size());
    if (added) trace_.sites.push_back(site);
    return entry->second;
  }

 private:
  struct SiteHash {
    std::size_t operator()(const Site& site) const {
      auto hash = static_cast<std::size_t>(site.phase);
      for (const TextId id : {site.op, site.module, site.user_line, site.library_line}) {
        hash = (hash ^ id) * 0x9e3779b97f4a7c15;
      }
      return hash;
    }
  };

  Trace& trace_;
  std::unordered_map<std::string, TextId> texts_{{"", 0}};
  std::unordered_map<Site, SiteId, SiteHash> sites_{{Site{}, 0}};
};

}  // namespace memplan
