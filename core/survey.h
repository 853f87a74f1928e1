#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the executor saw of a traced run in which it dropped every saved tensor. That trace shows
// the memory that no choice can remove. Events and ops are indices into it, and -1 is none.
namespace memplan {

// The contents of one storage, until something writes to it.
struct SurveyValue {
  std::string key;
  std::int64_t allocation = -1;  // -1 if holding it costs nothing
  int producer = -1;
  bool saved = false;    // for the backward pass
  bool escapes = false;  // a later section saves it too, so it is held whatever happens
  bool overwritten = false;
  std::int64_t unpacked_at = -1;
};

struct SurveyOp {
  std::string key;
  std::vector<int> inputs;
  int target = -1;  // the value that it overwrites
  bool recomputable = false;
  std::int64_t first_kernel = 0;
  std::int64_t end_kernel = 0;
};

// One pass from the start of a block to the start of the next.
struct SectionRun {
  std::string name;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t backward_begin = -1;
  bool is_last = false;  // of its forward pass
  std::vector<SurveyOp> ops;
  std::vector<SurveyValue> values;
};

// One time that a parameter's gradient was complete.
struct SurveyGradient {
  std::int64_t event = 0;
  std::int64_t allocation = -1;
};

struct SurveyParameter {
  std::string name;
  std::string model;
  std::int64_t allocation = -1;
  std::int64_t bytes = 0;
  std::int64_t elements = 0;
  bool pageable = false;
  std::vector<std::int64_t> state;  // allocations of the optimizer's
  std::vector<SurveyGradient> gradients;
};

struct Survey {
  std::vector<SectionRun> runs;  // in order
  std::vector<SurveyParameter> parameters;
  bool updates_separately = false;  // the optimizers can step a few parameters at a time
  bool steady_schedule = false;     // one backward pass a step, and no setting changes after it
  bool can_fuse = false;
  bool is_fused = false;
};

}  // namespace memplan
