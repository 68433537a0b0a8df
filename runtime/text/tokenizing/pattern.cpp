#include "runtime/text/tokenizing/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/core.h>
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

#include "runtime/base/error.h"
#include "runtime/text/utf8.h"

namespace yoke::tokenizing {
namespace {

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

std::string to_pcre2_syntax(std::string_view source) {
  const auto refusal = [](std::string_view feature) {
    return InputError(fmt::format("`{}` in a split pattern is not implemented", feature));
  };
  std::string translated;
  for (std::size_t i = 0; i < source.size(); ++i) {
    const std::string_view pair = source.substr(i, 2);
    const bool after_digit = i > 0 && std::isdigit(static_cast<unsigned char>(source[i - 1])) != 0;
    if (pair == "&&" || (pair == "}+" && after_digit)) throw refusal(pair);
    if (pair.size() < 2 || pair[0] != '\\') {
      translated += source[i];
      continue;
    }
    ++i;
    if (pair[1] == 's' || pair[1] == 'S') {
      // PCRE2's \s also takes U+180E.
      translated += pair[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
    } else if (std::isalnum(static_cast<unsigned char>(pair[1])) == 0 ||
               std::string_view("pPdDrntfx").find(pair[1]) != std::string_view::npos) {
      translated += pair;
    } else {
      throw refusal(pair);
    }
  }
  return translated;
}

}  // namespace

Pattern::Pattern(std::string_view source, Kind kind) {
  const std::string pattern = kind == Kind::regex ? to_pcre2_syntax(source) : std::string(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.c_str()), pattern.size(),
                                   PCRE2_UTF | (kind == Kind::regex ? PCRE2_UCP | PCRE2_MULTILINE : PCRE2_LITERAL),
                                   &error, &offset, nullptr);
  if (code == nullptr) throw InputError(fmt::format("the split pattern `{}` is invalid: {}", source, describe(error)));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  // Where this fails, PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

void Pattern::split(std::string_view text, const std::function<void(std::string_view, bool)>& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !context) throw std::bad_alloc();
  // Real patterns pass over a long run a few times. More than that is runaway backtracking.
  pcre2_set_match_limit(context.get(), std::min<std::size_t>(10'000 + 16 * text.size(), UINT32_MAX));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  std::size_t visited = 0;
  for (std::size_t from = 0; from < text.size();) {
    const int status =
        pcre2_match(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                    from, PCRE2_NO_UTF_CHECK, match.get(), context.get());
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) throw InputError("the tokenizer's split pattern failed on this text: " + describe(status));
    if (bounds[0] > visited) visit(text.substr(visited, bounds[0] - visited), false);
    if (bounds[1] > bounds[0]) visit(text.substr(bounds[0], bounds[1] - bounds[0]), true);
    from = visited = bounds[1];
    if (bounds[1] == bounds[0] && from < text.size()) from += utf8::first(text.substr(from)).size;
  }
  if (visited < text.size()) visit(text.substr(visited), false);
}

}  // namespace yoke::tokenizing
