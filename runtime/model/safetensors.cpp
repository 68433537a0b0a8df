#include "runtime/model/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/json.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, StoredTensor>;

constexpr std::uint64_t kLengthBytes = 8;
// Each tensor takes about a hundred bytes, and int4 experts come as a hundred thousand tensors or more.
constexpr std::size_t kMaxHeaderBytes = std::size_t{32} << 20;

// Empty unless `list` is a list of sizes.
std::optional<std::vector<std::int64_t>> read_sizes(const Json* list) {
  if (list == nullptr || !list->is_array()) return std::nullopt;
  std::vector<std::int64_t> sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<std::int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

// Tensors of other types are never read, so their size does not matter.
bool size_matches_shape(const StoredTensor& tensor) {
  std::uint64_t bytes = tensor.element_size();
  if (bytes == 0) return true;
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return false;
  }
  return bytes == tensor.bytes;
}

StoredTensor parse_entry(const Json& entry, std::uint64_t data_start, const std::string& subject) {
  const Json* type = find_member(entry, "dtype");
  const auto shape = read_sizes(find_member(entry, "shape"));
  const auto offsets = read_sizes(find_member(entry, "data_offsets"));
  if (type == nullptr || !type->is_string()) throw InputError(subject + " has no dtype");
  if (!shape) throw InputError(subject + " has no valid shape");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    throw InputError(subject + " has no valid data_offsets");
  }
  return {.type = type->get<std::string>(),
          .shape = *shape,
          .offset = data_start + offsets->front(),
          .bytes = static_cast<std::uint64_t>(offsets->back() - offsets->front())};
}

void check_no_overlap(const Tensors& tensors, const std::string& origin) {
  std::vector<const Tensors::value_type*> in_order;
  for (const auto& named : tensors) {
    if (named.second.bytes > 0) in_order.push_back(&named);
  }
  std::ranges::sort(in_order, {}, [](const auto* named) { return named->second.offset; });
  for (std::size_t i = 1; i < in_order.size(); ++i) {
    const auto& [name, tensor] = *in_order[i - 1];
    if (tensor.offset + tensor.bytes > in_order[i]->second.offset) {
      throw InputError(fmt::format("{}: the offsets of tensors {} and {} overlap", origin, name, in_order[i]->first));
    }
  }
}

std::string read_text(const WeightFile& file, std::uint64_t offset, std::size_t bytes) {
  std::string text(bytes, '\0');
  file.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

Tensors read_one_file(const fs::path& path) {
  const auto file = std::make_shared<const WeightFile>(path);
  refuse_lfs_pointer(read_text(*file, 0, std::min<std::uint64_t>(file->size(), 64)), path.string());
  std::uint64_t header_bytes = 0;
  if (file->size() >= kLengthBytes) file->read(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes > kMaxHeaderBytes) {
    throw InputError(fmt::format("{} is not a safetensors file: it claims a header of {} bytes, over the limit of {}",
                                 path.string(), header_bytes, kMaxHeaderBytes));
  }
  if (kLengthBytes + header_bytes > file->size()) {
    throw InputError(fmt::format("{} is truncated: its {} bytes end inside the header", path.string(), file->size()));
  }
  Tensors tensors = parse_safetensors_header(read_text(*file, kLengthBytes, header_bytes), file->size(), path.string());
  for (auto& named : tensors) named.second.file = file;
  return tensors;
}

Tensors read_shards(const fs::path& index_path) {
  const WeightFile index_file(index_path);  // It names a broken link, and refuses a pipe.
  const auto index = parse_shard_index(read_file(index_path, kMaxHeaderBytes), index_path.string());
  std::set<std::string> files;
  for (const auto& listed : index) files.insert(listed.second);

  Tensors tensors;
  for (const std::string& file : files) {
    for (auto& [name, tensor] : read_one_file(index_path.parent_path() / file)) {
      // Where two shards hold a tensor, the index decides.
      const auto listed = index.find(name);
      if (!tensors.contains(name) || (listed != index.end() && listed->second == file)) {
        tensors[name] = std::move(tensor);
      }
    }
  }
  return tensors;
}

Tensors read_all(const fs::path& folder) {
  std::error_code ignored;
  const auto has = [&](const char* name) { return exists(symlink_status(folder / name, ignored)); };
  if (has("model.safetensors")) return read_one_file(folder / "model.safetensors");
  if (has("model.safetensors.index.json")) return read_shards(folder / "model.safetensors.index.json");

  std::vector<fs::path> others;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    if (file.extension() == ".safetensors") others.push_back(file);
  }
  // AutoGPTQ names its one file after the scheme, such as gptq_model-4bit-128g.safetensors.
  if (others.size() == 1 && others[0].stem().string().find("-of-") == std::string::npos) {
    return read_one_file(others[0]);
  }
  std::string_view advice = "to run a config.json without weights, set random_weights";
  if (!others.empty()) {
    advice = "shards need their index, so fetch that too";
  } else if (has("pytorch_model.bin") || has("pytorch_model.bin.index.json")) {
    advice = "pytorch_model.bin is not supported, so save the model as safetensors";
  }
  throw InputError(
      fmt::format("{} has neither model.safetensors nor model.safetensors.index.json; {}", folder.string(), advice));
}

// A multimodal checkpoint's text model, under the names that it would have alone. Any other checkpoint is all text.
Tensors text_model_of(Tensors all) {
  constexpr std::string_view kWrapper = "language_model.";
  Tensors text;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(kWrapper)) text.emplace(name.substr(kWrapper.size()), tensor);
    if (name.starts_with("model.language_model."))
      text.emplace(std::string(name).erase(name.find(kWrapper), kWrapper.size()), tensor);
  }
  if (text.empty()) return all;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with("lm_head.")) text.emplace(name, tensor);
  }
  return text;
}

}  // namespace

Tensors parse_safetensors_header(std::string_view header, std::uint64_t file_bytes, const std::string& origin) {
  const Json entries = parse_json(header, "the header of " + origin);
  if (!entries.is_object()) throw InputError(fmt::format("the header of {} is not a JSON object", origin));
  Tensors tensors;
  for (const auto& [name, entry] : entries.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    const std::string subject = fmt::format("{}: tensor {}", origin, name);
    StoredTensor tensor = parse_entry(entry, kLengthBytes + header.size(), subject);
    if (tensor.offset + tensor.bytes > file_bytes) {
      throw InputError(
          fmt::format("{} is truncated, or its offsets are wrong: tensor {} ends at byte {}, outside the "
                      "file's {} bytes",
                      origin, name, tensor.offset + tensor.bytes, file_bytes));
    }
    if (!size_matches_shape(tensor)) {
      throw InputError(
          fmt::format("{} has {} bytes by its offsets, which is wrong for its shape and dtype", subject, tensor.bytes));
    }
    tensor.name = name;
    tensors.emplace(name, std::move(tensor));
  }
  check_no_overlap(tensors, origin);
  return tensors;
}

std::map<std::string, std::string> parse_shard_index(std::string_view text, const std::string& origin) {
  const Json index = parse_json_object(text, origin);
  const Json* weight_map = find_member(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) throw InputError(origin + " has no weight_map object");
  std::map<std::string, std::string> files;
  for (const auto& [name, value] : weight_map->get_ref<const Json::object_t&>()) {
    const std::string file = value.is_string() ? value.get<std::string>() : "";
    const fs::path path(file);
    // Judged by spelling alone, because the hub cache's symlinks rightly lead out of the folder.
    if (file.empty() || file.find('\0') != std::string::npos || path.is_absolute() ||
        std::find(path.begin(), path.end(), "..") != path.end()) {
      throw InputError(fmt::format("{}: tensor {} is said to be in {}, which is not a file inside the model's folder",
                                   origin, name, dump_json(value)));
    }
    files.emplace(name, file);
  }
  return files;
}

Tensors read_safetensors(const fs::path& folder) { return text_model_of(read_all(folder)); }

}  // namespace yoke
