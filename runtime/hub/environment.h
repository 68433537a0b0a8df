#pragma once
// The variables that huggingface_hub reads, with its defaults.
#include <filesystem>
#include <string>
#include <string_view>

namespace yoke::hub {

std::filesystem::path cache_folder();
std::string endpoint();  // With no slash at the end.
bool is_offline();
std::string access_token();        // Empty where there is none.
std::string certificate_bundle();  // Empty for the system's.

std::string_view trimmed(std::string_view text);

}  // namespace yoke::hub
