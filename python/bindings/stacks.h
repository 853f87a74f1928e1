// Reads the stacks that PyTorch's memory snapshots record.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>

#include "core/tables.h"
#include "memory/history.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

// Works out an allocation's site from a recorded stack, innermost frame first.
class StackReader {
 public:
  // `describe_file` is memplan._base.sources.describe_recorded.
  StackReader(Tables& tables, py::function describe_file)
      : tables_(tables), describe_file_(std::move(describe_file)) {}

  // `frames` is a list of dicts as in PyTorch's snapshots, or null.
  void read(PyObject* frames, HistoryEntry& entry);
  // Marks as backward the allocations that have no Python frame, if others have some. Those were
  // made on autograd's thread.
  void mark_backward(std::vector<HistoryEntry>& entries);
  [[nodiscard]] bool saw_python() const { return saw_python_; }

 private:
  struct File {
    std::string shown;  // empty for a file that reports do not name
    std::string role;
    std::unordered_map<long, TextId> lines;
  };

  struct Frame {
    PyObject* object = nullptr;
    std::optional<Phase> phase{};  // the phase that this frame implies, if any
    TextId op = 0;
    TextId line = 0;
    bool is_python = false;
    bool is_users = false;
  };

  File& file_of(PyObject* frame);
  TextId line_of(PyObject* frame, File& file);
  Frame describe(PyObject* object);

  Tables& tables_;
  py::function describe_file_;
  py::str filename_key_{"filename"};
  py::str line_key_{"line"};
  py::str name_key_{"name"};
  std::map<std::string, File, std::less<>> files_;
  // A cache, indexed by a frame's address. A snapshot's stacks share most of their frames.
  std::vector<Frame> recent_frames_{std::size_t{1} << 14U};
  bool saw_python_ = false;
};

}  // namespace memplan::bindings
