#include "runtime/comm/launch.h"

#include <fmt/core.h>

#include <charconv>
#include <cstring>

namespace yoke {

Launch read_launch(const std::function<const char*(const char*)>& variable) {
  const auto number = [&](const char* name) -> std::optional<int> {
    const char* text = variable(name);
    int value = 0;
    if (text == nullptr || std::from_chars(text, text + std::strlen(text), value).ec != std::errc{}) return {};
    return value;
  };
  // mpirun comes first: inside a Slurm allocation its ranks inherit the variables of the srun that started its daemons.
  if (const auto size = number("OMPI_COMM_WORLD_SIZE")) {
    return {number("OMPI_COMM_WORLD_RANK").value_or(0), size, false, true,
            number("OMPI_COMM_WORLD_LOCAL_SIZE") == size};
  }
  const bool has_interface = number("PMIX_RANK") || number("PMI_RANK");
  if (const auto size = number("SLURM_STEP_NUM_TASKS")) {
    return {number("SLURM_PROCID").value_or(0), size, true, has_interface, number("SLURM_STEP_NUM_NODES") == 1};
  }
  if (!has_interface) return {};
  return {number("PMIX_RANK").value_or(number("PMI_RANK").value_or(0)), number("PMI_SIZE"), false, true};
}

std::string describe_split_worlds(const Launch& launch) {
  return fmt::format("{} started {} processes, but MPI sees each as a job of one rank. {}",
                     launch.by_srun ? "srun" : "the launcher", launch.size.value_or(0),
                     launch.by_srun ? "Use `srun --mpi=pmix` (`srun --mpi=list` shows what this Slurm has), or run "
                                      "yokerun or mpirun inside the allocation"
                                    : "Use yokerun, or the mpirun of the Open MPI that yoke was built with");
}

}  // namespace yoke
