// What a script does with its weights and gradients besides plain training, such as clipping the
// gradients or averaging the weights. That limits when and where a plan may update them.
#pragma once

#include "planner/single_gpu/step.h"

namespace memplan::planner {

struct Habits {
  // Nothing uses a gradient or a trained weight between the backward pass and the update, and the
  // schedule is steady. Chunks may then be updated during the backward pass.
  bool leaves_gradients_alone = true;
  // Only the forward pass, the backward pass and the update use the trained weights. The CPU may
  // then update them.
  bool leaves_weights_alone = true;
  // How many more times a step goes over each gradient, besides making it and updating from it.
  // Accumulating over 4 micro-batches gives 3.
  double gradient_passes = 0;
};

Habits habits_of(const Step& step);

}  // namespace memplan::planner
