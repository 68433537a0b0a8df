#pragma once
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace yoke {

// true, yes, on, 1 and their opposites, in any case.
std::optional<bool> parse_boolean(std::string_view text);

// One value of a setting as it was typed. Each reading throws an InputError that starts with `origin`.
struct SettingValue {
  std::string typed;
  std::string origin;            // "--top-p", or "job.yaml:3: top_p"
  std::filesystem::path folder;  // Of the config file. Empty for a flag.

  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string nonempty_text() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] int integer(int least, int most = std::numeric_limits<int>::max()) const;
  [[nodiscard]] std::uint64_t seed() const;
  [[nodiscard]] double number(double least, double most = std::numeric_limits<float>::max()) const;
  [[nodiscard]] double positive(double most) const;
  // 46GB, 80GiB or 512MiB; a bare number is GB.
  [[nodiscard]] std::size_t bytes() const;
  // The index of the value among `choices`.
  [[nodiscard]] std::size_t choice(std::initializer_list<std::string_view> choices) const;
  [[nodiscard]] std::filesystem::path path() const;

  [[noreturn]] void refuse(std::string_view wanted) const;
};

}  // namespace yoke
