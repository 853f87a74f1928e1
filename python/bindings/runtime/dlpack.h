#pragma once

// The standard's own header. PyTorch ships a copy, which needs nothing else of torch.
#include <ATen/dlpack.h>

#include "python/bindings/runtime/objects.h"

namespace memplan::bindings {

rt::ElementType element_type_from_dlpack(DLDataType dtype);
Place place_from(DLDevice device);

// Takes the tensor over, unless it throws.
DeviceView adopt(DLManagedTensorVersioned* tensor);

}  // namespace memplan::bindings
