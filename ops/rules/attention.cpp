#include "ops/rules/rules.h"

namespace memplan::rules {

void add_attention(Table& /*table*/) {}

}  // namespace memplan::rules
