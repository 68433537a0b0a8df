#pragma once
// Turns a plan into what the kernels read, and brings it to the device.
#include <array>
#include <span>
#include <vector>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/delta/delta.h"
#include "kernels/cuda/projection/projection.h"
#include "kernels/cuda/sample/sample.h"
#include "runtime/backend/cuda/stream.h"
#include "runtime/backend/local_shape.h"

namespace yoke::cuda {

// On the device. A captured step pads a list that it uses with zeros, to a length that depends on the bucket alone.
template <class Entry>
struct List {
  const Entry* first = nullptr;
  int count = 0;
};

// Attention's work in one of a plan's two sets of page tables.
struct Paging {
  const RowInfo* rows;
  int decode_warps;
  List<DecodePart> decodes;
  List<SpanPart> shorts, tiles;
};

// The work of recurrent layers.
struct StateWork {
  List<StateSpan> decodes, spans;
  List<StateChunk> chunks;
};

// A step's launch shapes and device addresses. For a decode step they depend on the bucket, the flags and which lists
// are empty alone.
struct StepView {
  bool is_decode;  // All spans are short. Then `rows` is the batch bucket.
  int rows;
  int requests;
  bool gathers_logits;  // If there are several tensor ranks. Otherwise each draws from its own.
  bool masked;          // Then the step stops at the logits, until it has its masks.
  const SampleHeader* header;
  Squares* zeros;  // [2, kMaxDeferredRows]

  const SampleRequest* sample_requests;
  Paging whole, windowed;
  StateWork states;
  const std::int32_t* pages;  // Both sets, end to end.

  [[nodiscard]] const Paging& paging(int window) const { return window > 0 ? windowed : whole; }
};

// StepMasks on the device.
struct MaskView {
  const std::int32_t* of_request = nullptr;
  const std::uint32_t* words = nullptr;
};

// A ring of steps in flight, each with pinned memory for its input and its samples.
class StepRing {
 public:
  StepRing(Stream& stream, const LocalShape& shape);

  // Queues the copy of the plan. finish() follows the step's kernels.
  StepView begin(const StepPlan& plan);
  MaskView upload_masks(const StepMasks& masks);
  void finish(int samples);

  [[nodiscard]] bool oldest_finished() const;
  std::vector<Sample> collect();

 private:
  struct Staging {
    PinnedMemory memory;
    std::size_t capacity = 0;
  };
  struct Slot {
    Staging input, edits, masks;
    Event done = make_event();
    int samples = 0;
  };

  [[nodiscard]] Sample* results_of(std::size_t step) const;
  void* with_room(Staging& staging, std::size_t bytes);
  LogitEdit* upload_edits(std::span<const LogitEdit> edits);

  Stream& stream_;
  LocalShape shape_;
  std::size_t device_capacity_;
  DeviceMemory device_input_, device_edits_, device_masks_;
  StreamHandle edit_stream_ = make_stream();
  Event edits_arrived_ = make_event();
  PinnedMemory results_;
  std::array<Slot, kMaxStepsInFlight> slots_;
  std::size_t begun_ = 0;
  std::size_t collected_ = 0;
};

}  // namespace yoke::cuda
