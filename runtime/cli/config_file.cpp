#include "runtime/cli/config_file.h"

#include <fmt/core.h>
#include <yaml-cpp/anchor.h>
#include <yaml-cpp/emitterstyle.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <cstdint>
#include <sstream>

#include "runtime/base/error.h"
#include "runtime/base/nearest_name.h"

namespace yoke {
namespace {

// Works on the parser's events: a node tree would hide repeated keys, and nesting could only be refused afterwards.
class FlatReader final : public YAML::EventHandler {
 public:
  std::vector<ConfigEntry> entries;

  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser reports empty documents without end at some stray characters, such as a comma.
    if (mark.pos == document_start_) throw YAML::Exception(mark, kNotSettings);
    document_start_ = mark.pos;
  }
  void OnDocumentEnd() override {}

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    if (next_ != Next::document) refuse_nesting(mark);
    if (!entries.empty()) throw YAML::Exception(mark, "a config is one YAML document, and a second starts here");
    next_ = Next::key;
  }
  void OnMapEnd() override { next_ = Next::document; }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                       YAML::EmitterStyle::value /*style*/) override {
    if (next_ != Next::value) refuse_nesting(mark);
    entries.back().is_list = true;
    next_ = Next::item;
  }
  void OnSequenceEnd() override { next_ = Next::key; }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t /*anchor*/,
                const std::string& text) override {
    if (next_ == Next::document) throw YAML::Exception(mark, kNotSettings);
    if (tag.size() > 1 && tag.front() == '!') throw YAML::Exception(mark, "text that starts with ! needs quotes");
    if (next_ == Next::key) {
      entries.push_back({text, mark.line + 1});
      next_ = Next::value;
      return;
    }
    entries.back().values.push_back(text);
    if (next_ == Next::value) next_ = Next::key;
  }

  void OnNull(const YAML::Mark& mark, YAML::anchor_t /*anchor*/) override {
    if (next_ == Next::key) throw YAML::Exception(mark, kNotSettings);
    if (next_ == Next::item) throw YAML::Exception(mark, "a list item is empty; text such as null or # needs quotes");
    if (next_ == Next::value) next_ = Next::key;
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t /*anchor*/) override {
    throw YAML::Exception(mark, "YAML aliases are not supported; text that starts with * needs quotes");
  }

 private:
  enum class Next : std::uint8_t { document, key, value, item };
  static constexpr const char* kNotSettings = "expected a line of the form `name: value`";

  [[noreturn]] void refuse_nesting(const YAML::Mark& mark) const {
    if (next_ == Next::document || next_ == Next::key) throw YAML::Exception(mark, kNotSettings);
    throw YAML::Exception(mark, fmt::format("'{}' holds nested values, but settings are flat; text with a colon or "
                                            "a bracket needs quotes",
                                            excerpt(entries.back().key)));
  }

  Next next_ = Next::document;
  int document_start_ = -1;
};

}  // namespace

std::vector<ConfigEntry> parse_config(const std::string& text, const std::string& file) {
  if (text.find('\0') != std::string::npos) {
    throw InputError(fmt::format("{} contains NUL bytes; save it as UTF-8", file));
  }
  // Without the end marker, yaml-cpp lets an unclosed quote swallow the rest of the file.
  std::istringstream stream(text + (text.ends_with('\n') ? "...\n" : "\n...\n"));
  FlatReader reader;
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(reader)) {
    }
  } catch (const YAML::Exception& error) {
    const bool unclosed = error.msg == YAML::ErrorMsg::DOC_IN_SCALAR;
    const int last_line = static_cast<int>(std::ranges::count(text, '\n')) + (text.ends_with('\n') ? 0 : 1);
    throw InputError(fmt::format("{}:{}: {}", file, std::min(error.mark.line + 1, last_line),
                                 unclosed ? "a quote that opens at or above this line is never closed" : error.msg));
  }
  return std::move(reader.entries);
}

}  // namespace yoke
