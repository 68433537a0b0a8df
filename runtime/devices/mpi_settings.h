#pragma once
// Open MPI's own settings, where Yoke's choice of a network must not clash with them.
#include <filesystem>
#include <map>
#include <string>

namespace yoke {

// Where the Open MPI that is installed under `prefix` keeps its settings.
std::filesystem::path mpi_settings_folder(const std::filesystem::path& prefix);

// The MCA parameters in the site's file and the user's.
std::map<std::string, std::string> read_mca_files(const std::filesystem::path& prefix);

// For a rank that yokerun did not start, before MPI does. Open MPI hangs on a bridge such as docker0 that has the same
// address on every host, so this tells it to skip those, unless the user or site has said which interfaces to use.
void keep_mpi_off_bridges();

}  // namespace yoke
