#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "runtime/hub/http.h"

namespace yoke::hub {

inline constexpr const char* kConfigFile = "config.json";

// The hub counts requests in windows of five minutes. A wait longer than this ends the download instead.
inline constexpr std::chrono::seconds kLongestPause = std::chrono::minutes(10);

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;
  std::optional<std::uint64_t> size;  // Some mirrors give none.
};

struct Lookup {
  std::optional<RemoteFile> file;
  // Without a file: the hub itself said that there is none. A bare 404 may be a proxy's, and true only for now.
  bool is_surely_absent = false;
};

// One model's repository on the hub. Transient failures are tried again as huggingface_hub does; refusals are
// InputErrors. Revisions and file names must be plain, as hub.cpp checks: a URL escapes only a revision's slashes.
class Remote {
 public:
  Remote(std::string repository, Progress& progress);

  // Without `patient` there is one short try.
  Lookup find(const std::string& revision, const std::string& name, bool patient = true);

  // Delivers each byte from `offset` on once, in order. Returns the file's size.
  std::uint64_t download(const RemoteFile& file, std::uint64_t offset, const HttpClient::Receiver& receive);

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& name) const;
  [[noreturn]] void fail(const Response& response, const std::string& name) const;
  // Waits for the next try, or fails if there is to be none.
  void pause_after(const Response& response, const std::string& name, int failures);

  std::string repository_;
  std::string endpoint_;
  std::string token_;
  Progress& progress_;
  HttpClient http_;
};

inline constexpr std::size_t kSha1Digits = 40;
inline constexpr std::size_t kSha256Digits = 64;

bool is_commit_hash(std::string_view text);

// The hub's ETag for a file is its SHA-256, or for a small file git's SHA-1. Some mirrors give a plain SHA-1.
bool is_content_hash(std::string_view etag);

}  // namespace yoke::hub
