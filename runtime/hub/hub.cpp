#include "runtime/hub/hub.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/hub/cache.h"
#include "runtime/hub/environment.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kWeightIndex = "model.safetensors.index.json";
constexpr std::array kOptionalFiles{"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                                    "special_tokens_map.json", "chat_template.jinja"};

struct HubId {
  std::string repository;
  std::string revision;
};

bool has_plain_parts(const fs::path& path) {
  return !path.empty() &&
         std::all_of(path.begin(), path.end(), [](const fs::path& part) { return hub::is_plain_name(part.string()); });
}

HubId parse_hub_id(const std::string& model) {
  const std::size_t at = model.find('@');
  HubId id{model.substr(0, at), at == std::string::npos ? "main" : model.substr(at + 1)};
  if (!has_plain_parts(id.repository) || !has_plain_parts(id.revision) ||
      std::count(id.repository.begin(), id.repository.end(), '/') > 1) {
    throw InputError(fmt::format("model `{}` is neither an existing folder nor a hub id such as owner/name", model));
  }
  return id;
}

std::set<std::string> shards_of(const fs::path& index_file) {
  const Json index = read_json_object(index_file);
  const Json* weight_map = find_member(index, "weight_map");
  if (weight_map == nullptr) throw InputError(fmt::format("{} has no weight_map", index_file.string()));
  std::set<std::string> shards;
  for (const Json& shard : *weight_map) {
    if (!shard.is_string() || !has_plain_parts(shard.get<std::string>())) {
      throw InputError(fmt::format("{} names {}, which is not a file inside the model's folder", index_file.string(),
                                   dump_json(shard)));
    }
    shards.insert(shard.get<std::string>());
  }
  return shards;
}

// Asks `obtain` for each file that the snapshot lacks, small ones first, and returns the first needed file that it
// could not supply. No listing is used, since mirrors often serve none.
std::optional<std::string> complete(const fs::path& snapshot, ModelFiles wanted,
                                    const std::function<bool(const std::string&)>& obtain) {
  const auto have = [&](const std::string& name) { return fs::exists(snapshot / name) || obtain(name); };
  if (!have(kConfig)) return kConfig;
  if (wanted == ModelFiles::config) return std::nullopt;
  for (const char* name : kOptionalFiles) have(name);
  if (wanted == ModelFiles::no_weights || fs::exists(snapshot / kWeights)) return std::nullopt;
  if (!fs::exists(snapshot / kWeightIndex) && have(kWeights)) return std::nullopt;
  if (!have(kWeightIndex)) return kWeights;
  for (const std::string& shard : shards_of(snapshot / kWeightIndex)) {
    if (!have(shard)) return shard;
  }
  return std::nullopt;
}

fs::path download(const HubId& id, ModelFiles wanted, const hub::Cache& cache, bool patient, Progress& progress) {
  hub::Remote remote(id.repository, progress);
  const auto config = remote.find(id.revision, kConfig, patient);
  if (!config) {
    throw InputError(fmt::format("model `{}` is not a folder, and the hub has no such model with a {} at revision {}",
                                 id.repository, kConfig, id.revision));
  }
  // Every other file is asked for by commit, so that a push in mid-download cannot mix two versions.
  const std::string& commit = config->commit;
  const auto missing = complete(cache.snapshot(commit), wanted, [&](const std::string& name) {
    auto file = name == kConfig ? config : remote.find(commit, name);
    if (!file) {
      cache.remember_absent(commit, name);
      return false;
    }
    file->commit = commit;
    cache.fetch(*file, remote, progress);
    return true;
  });
  if (missing) {
    throw InputError(fmt::format("model `{}` has no {} on the hub{}", id.repository, *missing,
                                 *missing == kWeights ? "; only safetensors checkpoints are supported" : ""));
  }
  cache.remember_commit(id.revision, commit);
  return cache.snapshot(commit);
}

fs::path resolve_hub_id(const HubId& id, ModelFiles wanted, Progress& progress) {
  const fs::path root = hub::cache_folder();
  const hub::Cache cache(root, id.repository);
  const auto commit = cache.commit_of(id.revision);
  std::string unknown;  // Files that the cache lacks but the hub may have.
  const auto note_unknown = [&](const std::string& name) {
    if (!cache.is_known_absent(*commit, name)) unknown += (unknown.empty() ? "" : ", ") + name;
    return false;
  };
  const auto missing = commit ? complete(cache.snapshot(*commit), wanted, note_unknown) : kConfig;
  if (!missing && (unknown.empty() || hub::is_offline())) return cache.snapshot(*commit);
  if (hub::is_offline()) {
    throw InputError(fmt::format("model `{}` is not a folder, {} lacks its {}, and HF_HUB_OFFLINE forbids downloading",
                                 id.repository, root.string(), *missing));
  }
  if (missing) return download(id, wanted, cache, true, progress);
  try {
    return download({id.repository, *commit}, wanted, cache, false, progress);
  } catch (const std::runtime_error& error) {
    progress.throw_if_failed();
    log::info("using the cached `{}` without checking for {} ({})", id.repository, unknown, error.what());
    return cache.snapshot(*commit);
  }
}

}  // namespace

fs::path resolve_model(const std::string& model, ModelFiles wanted, Progress& progress) {
  std::error_code cause;
  const fs::file_status status = fs::status(model, cause);
  if (fs::is_directory(status)) return model;
  if (fs::exists(status))
    throw InputError(fmt::format("model `{}` is a file; give the folder with {}", model, kConfig));
  if (cause == std::errc::permission_denied) {
    throw InputError(fmt::format("cannot open model `{}`: {}", model, cause.message()));
  }
  try {
    return resolve_hub_id(parse_hub_id(model), wanted, progress);
  } catch (const fs::filesystem_error& error) {
    throw RunError(fmt::format("cannot use the model cache at {}: {}; HF_HOME chooses its place",
                               error.path1().string(), error.code().message()));
  }
}

}  // namespace yoke
