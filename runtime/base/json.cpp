#include "runtime/base/json.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/file.h"

namespace yoke {
namespace {

// The library's own builder has no depth limit, and takes quadratic time over the keys of an ordered object.
class Builder {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(Json::number_integer_t value) { return add(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  static bool binary(const Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }

  bool key(const std::string& name) {
    keys_.push_back(name);
    return true;
  }

  bool end_array() {
    const auto first = values_.begin() + static_cast<std::ptrdiff_t>(starts_.back());
    return close(Json::array_t(std::make_move_iterator(first), std::make_move_iterator(values_.end())));
  }

  bool end_object() {
    const std::size_t count = values_.size() - starts_.back();
    const std::size_t first_key = keys_.size() - count;
    std::vector<std::size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](std::size_t a, std::size_t b) { return keys_[first_key + a] < keys_[first_key + b]; });
    std::vector<bool> superseded(count);
    for (std::size_t i = 1; i < count; ++i) {
      superseded[order[i - 1]] = keys_[first_key + order[i - 1]] == keys_[first_key + order[i]];
    }
    Json::object_t object;
    object.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      if (!superseded[i]) object.emplace_back(std::move(keys_[first_key + i]), std::move(values_[starts_.back() + i]));
    }
    keys_.resize(first_key);
    return close(std::move(object));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    // The library's message starts with an error code and ends by quoting the input, which may be private or huge.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    cause = cause.substr(0, std::min(cause.find("; last read"), cause.find(" parsing '")));
    throw InputError(fmt::format("{} is not valid JSON: {}", source_, cause));
  }

  Json result() { return std::move(values_.front()); }

 private:
  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (starts_.size() == kMaxJsonDepth) {
      throw InputError(fmt::format("{} is nested more than {} levels deep", source_, kMaxJsonDepth));
    }
    starts_.push_back(values_.size());
    return true;
  }

  bool close(Json container) {
    values_.resize(starts_.back());
    starts_.pop_back();
    return add(std::move(container));
  }

  std::string_view source_;
  std::vector<Json> values_;         // The members of every open container, outermost first.
  std::vector<std::string> keys_;    // Likewise their keys.
  std::vector<std::size_t> starts_;  // Where each open container begins in values_.
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source, std::size_t max_bytes) {
  if (text.size() > max_bytes) {
    throw InputError(fmt::format("{} has {} bytes, over the limit of {}", source, text.size(), max_bytes));
  }
  // The library takes a NUL for the end of the input and would ignore the rest.
  if (text.find('\0') != std::string_view::npos) {
    throw InputError(fmt::format("{} is not valid JSON: it contains NUL bytes; save it as UTF-8", source));
  }
  Builder builder(source);
  Json::sax_parse(text.data(), text.data() + text.size(), &builder);
  return builder.result();
}

Json parse_json_object(std::string_view text, std::string_view file) {
  refuse_lfs_pointer(text, file);
  Json value = parse_json(text, file);
  if (!value.is_object()) throw InputError(fmt::format("{} must hold a JSON object", file));
  return value;
}

Json read_json_object(const std::filesystem::path& file) {
  return parse_json_object(read_file(file, kMaxJsonBytes), file.string());
}

std::string dump_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

const Json* find_member(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

}  // namespace yoke
