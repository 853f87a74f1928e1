// From the plain data of PyTorch's memory snapshot to a Trace.
#include <algorithm>
#include <map>

#include "core/errors.h"
#include "memory/replay.h"
#include "memory/step_inference.h"
#include "python/bindings/stacks.h"

namespace memplan::bindings {
namespace {

const std::map<std::string_view, Action> kActions{
    {"alloc", Action::kAlloc},
    {"free_requested", Action::kFreeRequested},
    {"free_completed", Action::kFreeCompleted},
    {"free", Action::kFreeCompleted},
    {"segment_alloc", Action::kSegmentAlloc},
    {"segment_free", Action::kSegmentFree},
    {"segment_map", Action::kSegmentMap},
    {"segment_unmap", Action::kSegmentUnmap},
    {"oom", Action::kOutOfMemory},
};

PyObject* field(py::handle record, const py::str& key) {
  if (!PyDict_Check(record.ptr())) throw BadInput("a record is not a dict");
  PyObject* value = PyDict_GetItem(record.ptr(), key.ptr());
  return value == Py_None ? nullptr : value;
}

std::int64_t number(PyObject* value, const py::str& key) {
  if (value == nullptr || !PyLong_Check(value)) {
    throw BadInput("a record's '" + std::string(key) + "' is missing or not a whole number");
  }
  int overflow = 0;
  return PyLong_AsLongLongAndOverflow(value, &overflow);
}

std::int64_t number(py::handle record, const py::str& key) {
  return number(field(record, key), key);
}

std::int64_t number_or(py::handle record, const py::str& key, std::int64_t absent) {
  PyObject* value = field(record, key);
  return value == nullptr ? absent : number(value, key);
}

bool is(PyObject* value, const char* text) {
  return value != nullptr && PyUnicode_Check(value) &&
         PyUnicode_CompareWithASCIIString(value, text) == 0;
}

class SnapshotReader {
 public:
  SnapshotReader(Trace& trace, py::function describe_file)
      : trace_(trace), tables_(trace), stacks_(tables_, std::move(describe_file)) {}

  void read_entry(py::handle record) {
    PyObject* action = field(record, action_);
    const char* name =
        action != nullptr && PyUnicode_Check(action) ? PyUnicode_AsUTF8(action) : nullptr;
    if (name == nullptr) throw BadInput("a record's 'action' is missing or not text");
    const auto known = kActions.find(name);
    if (known == kActions.end()) {
      if (!is(action, "snapshot")) trace_.properties["unknown_actions"] = "yes";
      return;
    }
    HistoryEntry entry{.action = known->second,
                       .stream = stream_of(record),
                       .pool = pool_of(field(record, pool_)),
                       .bytes = number(record, size_)};
    if (entry.action == Action::kOutOfMemory) {
      trace_.properties["device_free"] = std::to_string(number_or(record, "device_free", -1));
    } else {
      entry.address = number(record, addr_);
    }
    if (entry.action == Action::kAlloc || entry.action == Action::kOutOfMemory) {
      stacks_.read(field(record, frames_), entry);
    }
    history_.entries.push_back(entry);
  }

  void read_segment(py::handle record) {
    const SegmentChange segment{.address = number(record, "address"),
                                .bytes = number(record, "total_size"),
                                .stream = stream_of(record),
                                .pool = pool_of(field(record, "segment_pool_id")),
                                .small = is(field(record, "segment_type"), "small"),
                                .expandable = field(record, "is_expandable") == Py_True};
    history_.final_segments.push_back(segment);
    PyObject* blocks = field(record, "blocks");
    if (blocks == nullptr || !PyList_Check(blocks)) throw BadInput("a segment has no 'blocks'");
    Address end = std::clamp<Address>(segment.address, 0, kUnlimited);
    for (const py::handle block : py::reinterpret_borrow<py::list>(blocks)) {
      const Bytes size = number(block, size_);
      HistoryEntry entry{.stream = segment.stream,
                         .pool = segment.pool,
                         .address = number_or(block, address_, end),
                         .bytes = number_or(block, requested_, size)};
      end = std::min(end + std::clamp<Bytes>(size, 0, kMaxAllocation), kUnlimited);
      if (is(field(block, state_), "inactive")) continue;
      if (entry.bytes == 0) entry.bytes = size;
      stacks_.read(field(block, frames_), entry);
      history_.final_blocks.push_back(entry);
    }
  }

  void finish(const AllocatorConfig& config) {
    history_.releases_selectively =
        config.max_split_size != kUnlimited || config.garbage_collection_threshold > 0;
    stacks_.mark_backward(history_.entries);
    add_history(trace_, history_);
    infer_categories(trace_);
    if (stacks_.saw_python()) trace_.properties["has_stacks"] = "yes";
  }

 private:
  StreamId stream_of(py::handle record) {
    const std::int64_t pointer = number_or(record, stream_, 0);
    return streams_.try_emplace(pointer, streams_.size()).first->second;
  }

  std::uint32_t pool_of(PyObject* id) {
    if (id == nullptr) return 0;
    if ((!PyTuple_Check(id) && !PyList_Check(id)) || PySequence_Fast_GET_SIZE(id) != 2) {
      throw BadInput("a pool's id is not a pair");
    }
    const std::pair key(number(PySequence_Fast_GET_ITEM(id, 0), pool_),
                        number(PySequence_Fast_GET_ITEM(id, 1), pool_));
    return pools_.try_emplace(key, pools_.size()).first->second;
  }

  Trace& trace_;
  Tables tables_;
  StackReader stacks_;
  History history_;
  std::map<std::int64_t, StreamId> streams_{{0, 0}};
  std::map<std::pair<std::int64_t, std::int64_t>, std::uint32_t> pools_{{{0, 0}, 0}};
  py::str action_{"action"}, addr_{"addr"}, address_{"address"}, size_{"size"}, stream_{"stream"},
      frames_{"frames"}, pool_{"pool_id"}, requested_{"requested_size"}, state_{"state"};
};

// A snapshot does not say which torch made it, and releases break ties between free blocks
// differently. So this picks the release whose replay matches the recorded addresses for longest.
TorchVersion likeliest_release(const Trace& trace, const std::string& settings) {
  const auto agreement = [&](TorchVersion torch) {
    const Placement placed = place(trace, {.config = parse_allocator_config(settings, torch)});
    return std::ranges::mismatch(placed.addresses, trace.recorded.addresses).in1 -
           placed.addresses.begin();
  };
  const auto older = agreement({2, 11});
  const bool is_newer = older < std::ssize(trace.allocations) && agreement({2, 13}) > older;
  return {2, is_newer ? 13 : 11};
}

Trace read_snapshot(const py::list& entries, const py::list& segments, const std::string& settings,
                    py::function describe_file) {
  Trace trace;
  SnapshotReader reader(trace, std::move(describe_file));
  for (const py::handle entry : entries) reader.read_entry(entry);
  for (const py::handle segment : segments) reader.read_segment(segment);
  reader.finish(parse_allocator_config(settings, {}));
  trace.torch = likeliest_release(trace, settings);
  return trace;
}

}  // namespace

void bind_snapshot_reader(py::module_& module) { module.def("read_snapshot", read_snapshot); }

}  // namespace memplan::bindings
