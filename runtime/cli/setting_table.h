#pragma once
// The one description of every setting: config keys, flags and --help all come from it.
#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/cli/setting_value.h"
#include "runtime/cli/settings.h"

namespace yoke {

enum class Arity : std::uint8_t {
  one,
  repeatable,  // One value a flag, and the flag may come again. In a file, a value or a list.
  many,        // Likewise, and a flag takes several values.
};

struct Setting {
  std::string_view name;
  std::string_view placeholder;  // Empty for a boolean.
  std::string_view help;
  void (*apply)(Settings&, const SettingValue&);  // Once for each value.
  Arity arity = Arity::one;
};

struct SettingGroup {
  std::string_view title;
  std::vector<Command> commands;  // Those that take its flags. A config may hold the settings of any command.
  std::vector<Setting> settings;
};

const std::vector<SettingGroup>& setting_groups();

}  // namespace yoke
