// Each enum has one table, `names_of(Enum{})`, which stands beside it and lists its enumerators'
// names in order. The argument checks, the messages and Python all read that table.
#pragma once

#include <array>
#include <string_view>

namespace lastbit {

template <class... Name>
constexpr std::array<std::string_view, sizeof...(Name)> name_table(const Name&... each) {
  return {each...};
}

}  // namespace lastbit
