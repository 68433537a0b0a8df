// Broadcasts ids shaped like NCCL's, so that every byte value passes through every position. Built with each
// signedness of char, together with the code under test.
#include <array>
#include <cstdio>
#include <limits>

#include "runtime/comm/mpi_group.h"

int main() {  // NOLINT(bugprone-exception-escape): an exception fails the test.
  MPI_Init(nullptr, nullptr);
  const auto world = yoke::Communicator::duplicate(MPI_COMM_WORLD, std::chrono::seconds(30));
  yoke::Unwatched progress;
  yoke::MpiGroup group(*world, progress);
  int intact = 0;
  for (int shift = 0; shift < 256; ++shift) {
    std::array<char, 128> sent{};
    for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = static_cast<char>(shift + i);
    std::array<char, 128> id{};
    if (group.rank() == 0) id = sent;
    group.broadcast(std::as_writable_bytes(std::span(id)), 0);
    intact += id == sent ? 1 : 0;
  }
  std::printf("%d intact, char is %s\n", intact, std::numeric_limits<char>::is_signed ? "signed" : "unsigned");
  world->free();
  MPI_Finalize();
}
