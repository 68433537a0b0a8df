#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "runtime/hub/http.h"

namespace yoke::hub {

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // Names the contents, and so the blob in the cache.
  std::uint64_t size;
};

// One model's repository on the hub. Transient failures are tried again; refusals are InputErrors.
class Remote {
 public:
  Remote(std::string repository, Progress& progress);

  // Empty where the hub has no such file. Without `patient` there is one short try.
  std::optional<RemoteFile> find(const std::string& revision, const std::string& name, bool patient = true);

  // Delivers every byte from `offset` on, and none past the file's size.
  void download(const RemoteFile& file, std::uint64_t offset, const HttpClient::Receiver& receive);

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& name) const;
  [[noreturn]] void fail(const Response& response, const std::string& name) const;
  void pause_after(int failures);

  std::string repository_;
  std::string endpoint_;
  std::string token_;
  Progress& progress_;
  HttpClient http_;
};

bool is_commit_hash(std::string_view text);

// Letters, digits, '-', '_' and '.', but no dot first: safe as a file name.
bool is_plain_name(std::string_view text);

}  // namespace yoke::hub
