#include "ops/notation.h"

#include <gtest/gtest.h>

#include <random>

#include "core/errors.h"

namespace memplan {
namespace {

constexpr std::string_view kCall =
    R"(aten::f.x(bf16[4,2]{1,4}+3,(none,number:f64[]{},undefined),~1e-05,-7,true,"mean")|tf32|default=f16)";
constexpr std::string_view kFootprint =
    "+32 +5..9? blas -1 blaslt empty_cache => (f32[8]{1}#0,host:i64[]{},4)";

TEST(Notation, RoundTrips) {
  EXPECT_EQ(to_text(parse_op_call(kCall)), kCall);
  EXPECT_EQ(to_text(parse_footprint(kFootprint)), kFootprint);
}

TEST(Notation, RefusesFootprintsThatCannotHappen) {
  for (const char* text : {"-0 => ()", "+8 -0 -0 => ()", "+8 -0 => (f32[1]{1}#0)",
                           "+8 => (f32[3]{1}#0)", "=> (f32[1]{1})", "=> ((((((()))))))"}) {
    EXPECT_THROW(parse_footprint(text), BadInput) << text;
  }
}

TEST(Notation, MutatedTextIsRefusedOrReadsBackTheSame) {
  std::mt19937 random(0);
  int accepted = 0;
  for (int i = 0; i < 20000; ++i) {
    std::string text(i % 2 == 0 ? kCall : kFootprint);
    text.replace(random() % text.size(), random() % 3,
                 text.substr(random() % text.size(), random() % 4));
    const auto reprint = [&](const std::string& source) {
      return i % 2 == 0 ? to_text(parse_op_call(source)) : to_text(parse_footprint(source));
    };
    try {
      text = reprint(text);
    } catch (const BadInput&) {
      continue;
    }
    ++accepted;
    EXPECT_EQ(reprint(text), text);
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace memplan
