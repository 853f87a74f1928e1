#include "python/bindings/stacks.h"

#include <bit>

#include "core/errors.h"

namespace memplan::bindings {
namespace {

constexpr std::size_t kLongestName = 1000;

std::string_view text_of(PyObject* object) {
  Py_ssize_t length = 0;
  const char* text =
      object != nullptr && PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : "";
  if (text == nullptr) PyErr_Clear();
  return text == nullptr ? "?" : std::string_view(text, static_cast<std::size_t>(length));
}

// "at::_ops::mm::call(...)" is aten::mm.
std::string op_in(std::string_view function) {
  constexpr std::string_view kOps = "at::_ops::";
  if (!function.starts_with(kOps)) return "";
  function = function.substr(kOps.size(), kLongestName);
  const auto is_word = [](unsigned char c) {
    return c == '_' || (c < 128 && std::isalnum(c) != 0);
  };
  return "aten::" + std::string(function.begin(), std::ranges::find_if_not(function, is_word));
}

Phase nested(Phase outer, Phase inner) {
  if (outer == Phase::kBackward && inner == Phase::kForward) return Phase::kRecompute;
  // An optimizer may run a closure, or be run by a hook. In both cases the inner phase counts.
  const bool yields = outer == Phase::kOther || inner == Phase::kOptimizer ||
                      (outer == Phase::kOptimizer && inner != Phase::kSetup);
  return yields ? inner : outer;
}

}  // namespace

StackReader::File& StackReader::file_of(PyObject* frame) {
  if (!PyDict_Check(frame)) throw BadInput("a stack frame is not a dict");
  const auto name = text_of(PyDict_GetItem(frame, filename_key_.ptr())).substr(0, kLongestName);
  if (const auto found = files_.find(name); found != files_.end()) return found->second;
  auto [shown, role] = describe_file_(py::bytes(name)).cast<std::pair<std::string, std::string>>();
  return files_[std::string(name)] = {std::move(shown), std::move(role), {}};
}

TextId StackReader::line_of(PyObject* frame, File& file) {
  PyObject* number = PyDict_GetItem(frame, line_key_.ptr());
  int overflow = 0;
  const long line =
      number != nullptr && PyLong_Check(number) ? PyLong_AsLongAndOverflow(number, &overflow) : 0;
  TextId& text = file.lines[line];
  if (text == 0) text = tables_.intern(file.shown + ':' + std::to_string(line));
  return text;
}

StackReader::Frame StackReader::describe(PyObject* object) {
  File& file = file_of(object);
  const std::string_view role = file.role;
  const std::string_view name = text_of(PyDict_GetItem(object, name_key_.ptr()));
  Frame frame{.object = object, .is_python = role != "native", .is_users = role == "user"};
  if (role == "native") {
    if (name.starts_with("torch::autograd::Engine")) frame.phase = Phase::kBackward;
    frame.op = tables_.intern(op_in(name));
  } else if (role == "user" || role == "library") {
    if (name == "forward") frame.phase = Phase::kForward;
    if (name == "__init__" || name == "from_pretrained") frame.phase = Phase::kSetup;
    frame.line = line_of(object, file);
  } else if (role == "module") {
    frame.phase =
        name.ends_with("call_impl") || name == "__call__" ? Phase::kForward : Phase::kSetup;
  } else if (role != "machinery") {
    frame.phase = role == "optimizer" ? Phase::kOptimizer : Phase::kBackward;
  }
  return frame;
}

void StackReader::read(PyObject* frames, HistoryEntry& entry) {
  if (frames == nullptr || frames == Py_None) return;
  if (!PyList_Check(frames) && !PyTuple_Check(frames)) throw BadInput("'frames' is not a list");
  Site site{.phase = Phase::kOther};
  bool has_python = false;
  // From the outermost frame inward.
  for (Py_ssize_t i = PySequence_Fast_GET_SIZE(frames); i-- > 0;) {
    PyObject* object = PySequence_Fast_GET_ITEM(frames, i);
    Frame& frame =
        recent_frames_[std::bit_cast<std::uintptr_t>(object) / 64 % recent_frames_.size()];
    if (frame.object != object) frame = describe(object);
    has_python = has_python || frame.is_python;
    if (site.op == 0) site.op = frame.op;
    if (frame.phase) site.phase = nested(site.phase, *frame.phase);
    if (frame.line == 0) continue;
    site.library_line = frame.is_users ? 0 : frame.line;
    if (frame.is_users) site.user_line = frame.line;
    if (frame.is_users && site.phase == Phase::kOther) entry.loop_line = frame.line;
  }
  saw_python_ = saw_python_ || has_python;
  if (site.phase == Phase::kSetup) {
    entry.category = Category::kParameter;
    entry.loop_line = 0;
  }
  if (has_python || site.op != 0) entry.site = tables_.intern(site);
}

void StackReader::mark_backward(std::vector<HistoryEntry>& entries) {
  if (!saw_python_) return;
  const SiteId backward = tables_.intern(Site{.phase = Phase::kBackward});
  for (HistoryEntry& entry : entries) {
    if (entry.site == 0) entry.site = backward;
  }
}

}  // namespace memplan::bindings
