// Converts DLPack's types and tensors to the runtime's.
#pragma once

// The standard's own header. PyTorch ships a copy, which needs nothing else of torch.
#include <ATen/dlpack.h>

#include "python/bindings/runtime/objects.h"

namespace memplan::bindings {

rt::ElementType element_type_from_dlpack(DLDataType dtype);
Place place_from(DLDevice device);

// The result owns the tensor. If this throws, the caller still does.
DeviceView adopt(DLManagedTensorVersioned* tensor);

}  // namespace memplan::bindings
