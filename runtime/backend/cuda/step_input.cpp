#include "runtime/backend/cuda/step_input.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <span>
#include <stdexcept>

#include "runtime/backend/cuda/attention_work.h"

namespace yoke::cuda {
namespace {

constexpr std::size_t kAlignment = 16;

// Padding rows cost little beside the weights, and each bucket costs a capture.
int bucket_for(int rows) {
  if (rows <= 16) return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
  return round_up(rows, rows <= 128 ? 16 : 32);
}

std::vector<RowInfo> describe_rows(const StepPlan& plan, int padded_rows) {
  std::vector<RowInfo> rows(padded_rows, {.page = -1});
  for (const SequenceSpan& sequence : plan.sequences) {
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.context - sequence.rows + i;
      rows[sequence.first_row + i] = {plan.tokens[sequence.first_row + i], position,
                                      plan.pages[sequence.first_page + position / kPageTokens], sequence.first_page};
    }
  }
  return rows;
}

// A list, and the entries that it is padded to.
template <class Entry>
struct HostList {
  std::vector<Entry> values;
  int entries = static_cast<int>(values.size());

  void pad_to(int count) { entries = values.empty() ? 0 : count; }
};

struct HostPaging {
  std::vector<RowInfo> rows;
  int decode_warps;
  HostList<DecodePart> decodes;
  HostList<SpanPart> shorts, tiles;
};

HostPaging describe_paging(const StepPlan& plan, const StepView& view, const AttentionShape& shape) {
  const auto sequences = view.is_decode ? view.rows : static_cast<int>(plan.sequences.size());
  const DecodeShape decode = decode_shape(shape, sequences);
  HostPaging paging{.rows = describe_rows(plan, view.rows),
                    .decode_warps = decode.warps,
                    .decodes = {decode_parts(plan, shape.decodes, decode)},
                    .shorts = {short_parts(plan, shape)},
                    .tiles = {prefill_tiles(plan, shape.short_rows)}};
  if (view.is_decode) {
    paging.decodes.pad_to(decode.max_parts);
    paging.shorts.pad_to(most_split_parts(shape) + view.rows);
  }
  return paging;
}

// The window's page tables will lie behind the others.
HostPaging with_window_pages(HostPaging paging, const StepPlan& plan) {
  if (plan.window_pages.empty()) return paging;
  const auto offset = static_cast<int>(round_up(plan.pages.size(), kAlignment / sizeof(std::int32_t)));
  for (RowInfo& row : paging.rows) {
    if (row.page >= 0) row.page = plan.window_pages[row.first_page + row.position / kPageTokens];
    row.first_page += offset;
  }
  for (DecodePart& part : paging.decodes.values) part.first_page += offset;
  for (SpanPart& part : paging.shorts.values) part.first_page += offset;
  for (SpanPart& tile : paging.tiles.values) tile.first_page += offset;
  return paging;
}

struct HostStates {
  HostList<StateSpan> decodes, spans;
  HostList<StateChunk> chunks;
};

HostStates describe_states(const StepPlan& plan, const StepView& view, bool invariant) {
  std::vector<StateSpan> decodes, spans;
  std::vector<StateChunk> chunks;
  for (std::size_t i = 0; i < plan.states.size(); ++i) {
    const StateSpan span{plan.sequences[i].first_row, plan.sequences[i].rows, plan.states[i]};
    const bool in_chunks = span.rows > 1 && !invariant;
    (in_chunks ? spans : decodes).push_back(span);
    for (int offset = 0; in_chunks && offset < span.rows; offset += kDeltaChunkRows) chunks.push_back({span, offset});
  }
  HostStates states{{std::move(decodes)}, {std::move(spans)}, {std::move(chunks)}};
  if (view.is_decode) states.decodes.pad_to(view.rows);
  return states;
}

// Bounds what begin() packs.
std::size_t input_bytes(const LocalShape& shape, const Stream& stream) {
  const StepLimits& limits = shape.limits;
  std::size_t bytes = sizeof(SampleHeader) + sizeof(Squares) * 2 * kMaxDeferredRows +
                      limits.sequences * (sizeof(SampleRequest) + sizeof(StateSpan)) +
                      limits.rows * sizeof(StateChunk) + 32 * kAlignment;
  for (const HeadLayout& heads : {shape.heads, shape.window_heads}) {
    const AttentionShape attention(shape, heads, stream);
    bytes += limits.rows * (sizeof(RowInfo) + sizeof(SpanPart)) +
             most_decode_parts(attention, limits.sequences) * sizeof(DecodePart) +
             most_split_parts(attention) * sizeof(SpanPart) +
             sizeof(std::int32_t) * limits.sequences * ceil_div(limits.context, kPageTokens);
  }
  return bytes;
}

// Lays arrays end to end. With no host buffer it only counts.
struct Packer {
  std::byte* host;
  std::byte* device;
  std::size_t used = 0;

  // Entries past the values are zero.
  template <class Entry>
  Entry* add(const std::vector<Entry>& values, std::size_t entries) {
    const std::size_t filled = values.size() * sizeof(Entry);
    const std::size_t bytes = round_up(entries * sizeof(Entry), kAlignment);
    if (host != nullptr) {
      std::ranges::copy(std::as_bytes(std::span(values)), host + used);
      std::memset(host + used + filled, 0, bytes - filled);
    }
    used += bytes;
    return reinterpret_cast<Entry*>(device + used - bytes);
  }

  template <class Entry>
  List<Entry> add(const HostList<Entry>& list) {
    return {add(list.values, list.entries), list.entries};
  }

  Paging add(const HostPaging& paging) {
    return {add(paging.rows, paging.rows.size()), paging.decode_warps, add(paging.decodes), add(paging.shorts),
            add(paging.tiles)};
  }
};

}  // namespace

StepRing::StepRing(Stream& stream, const LocalShape& shape)
    : stream_(stream),
      shape_(shape),
      device_capacity_(input_bytes(shape, stream)),
      device_input_(allocate_device(device_capacity_)),
      device_edits_(allocate_device(2 * sizeof(LogitEdit) * kMaxStepEdits)),
      device_masks_(allocate_device(
          sizeof(std::uint32_t) * shape_.limits.sequences * (1 + mask_words(shape.vocabulary)) + 2 * kAlignment)),
      results_(allocate_pinned(std::size_t{kMaxStepsInFlight} * shape_.limits.sequences * sizeof(Sample))) {}

Sample* StepRing::results_of(std::size_t step) const {
  return static_cast<Sample*>(results_.get()) + step % slots_.size() * shape_.limits.sequences;
}

StepView StepRing::begin(const StepPlan& plan) {
  StepView view{.rows = static_cast<int>(plan.tokens.size()), .requests = static_cast<int>(plan.requests.size())};
  const auto sequences = static_cast<int>(plan.sequences.size());
  if (view.rows == 0 || view.rows > shape_.limits.rows ||
      std::max(sequences, view.requests) > shape_.limits.sequences || plan.edits.size() > kMaxStepEdits ||
      begun_ - collected_ == slots_.size()) {
    throw std::logic_error("a step is outside its limits");
  }
  view.gathers_logits = is_invariant(shape_) || std::ranges::any_of(plan.requests, truncates);
  view.masked = plan.masked;
  const int longest = std::ranges::max(plan.sequences, {}, &SequenceSpan::rows).rows;
  view.is_decode = longest <= (plan.states.empty() ? shape_.limits.short_rows : 1) &&
                   view.rows <= shape_.limits.sequences && view.requests <= view.rows;
  if (view.is_decode)
    view.rows = view.requests = std::min({bucket_for(view.rows), shape_.limits.rows, shape_.limits.sequences});
  const auto describe = [&](const HeadLayout& heads) { return describe_paging(plan, view, {shape_, heads, stream_}); };
  const HostPaging whole = describe(shape_.heads);
  std::optional<HostPaging> windowed;
  if (!plan.window_pages.empty() || shape_.window_heads != shape_.heads)
    windowed = with_window_pages(describe(shape_.window_heads), plan);
  const HostStates states = describe_states(plan, view, is_invariant(shape_));

  const std::vector<SampleHeader> header{
      {static_cast<int>(plan.requests.size()), upload_edits(plan.edits), results_of(begun_)}};
  const auto pack = [&](void* host) {
    Packer packer{static_cast<std::byte*>(host), static_cast<std::byte*>(device_input_.get())};
    view.header = packer.add(header, 1);
    view.zeros = packer.add(std::vector<Squares>{}, std::size_t{2} * kMaxDeferredRows);

    view.sample_requests = packer.add(plan.requests, view.requests);
    view.whole = packer.add(whole);
    view.windowed = windowed ? packer.add(*windowed) : view.whole;
    view.states = {packer.add(states.decodes), packer.add(states.spans), packer.add(states.chunks)};
    view.pages = packer.add(plan.pages, plan.pages.size());
    packer.add(plan.window_pages, plan.window_pages.size());
    return packer.used;
  };
  const std::size_t bytes = pack(nullptr);
  if (bytes > device_capacity_) throw std::logic_error("a step's page tables are outside their limits");
  void* staged = with_room(slots_.at(begun_ % slots_.size()).input, bytes);
  pack(staged);
  check(cudaMemcpyAsync(device_input_.get(), staged, bytes, cudaMemcpyHostToDevice, stream_.handle()),
        "uploading a step");
  return view;
}

void* StepRing::with_room(Staging& staging, std::size_t bytes) {
  if (bytes > staging.capacity) {
    stream_.drain();  // Freeing pinned memory waits for the device, with no deadline.
    staging.capacity = std::max<std::size_t>(2 * bytes, 256 << 10);
    staging.memory = allocate_pinned(staging.capacity);
  }
  return staging.memory.get();
}

// Penalties can make megabytes of these, so they travel while the step before runs. Two buffers take turns.
LogitEdit* StepRing::upload_edits(std::span<const LogitEdit> edits) {
  LogitEdit* buffer = static_cast<LogitEdit*>(device_edits_.get()) + begun_ % 2 * kMaxStepEdits;
  if (edits.empty()) return buffer;
  void* staged = with_room(slots_.at(begun_ % slots_.size()).edits, edits.size_bytes());
  std::memcpy(staged, edits.data(), edits.size_bytes());
  const Event& buffer_free = slots_.at((begun_ + slots_.size() - 2) % slots_.size()).done;
  const auto upload = [](cudaError_t status) { check(status, "uploading penalties"); };
  upload(cudaStreamWaitEvent(edit_stream_.get(), buffer_free.get()));
  upload(cudaMemcpyAsync(buffer, staged, edits.size_bytes(), cudaMemcpyHostToDevice, edit_stream_.get()));
  upload(cudaEventRecord(edits_arrived_.get(), edit_stream_.get()));
  upload(cudaStreamWaitEvent(stream_.handle(), edits_arrived_.get()));
  return buffer;
}

MaskView StepRing::upload_masks(const StepMasks& masks) {
  void* staged = with_room(slots_.at(begun_ % slots_.size()).masks,
                           sizeof(std::uint32_t) * (masks.of_request.size() + masks.words.size()) + 2 * kAlignment);
  Packer packer{static_cast<std::byte*>(staged), static_cast<std::byte*>(device_masks_.get())};
  const MaskView view{packer.add(masks.of_request, masks.of_request.size()),
                      packer.add(masks.words, masks.words.size())};
  check(cudaMemcpyAsync(packer.device, packer.host, packer.used, cudaMemcpyHostToDevice, stream_.handle()),
        "uploading masks");
  return view;
}

void StepRing::finish(int samples) {
  check(cudaGetLastError(), "launching a step's kernels");
  Slot& slot = slots_.at(begun_++ % slots_.size());
  slot.samples = samples;
  check(cudaEventRecord(slot.done.get(), stream_.handle()), "queueing a step");
}

bool StepRing::oldest_finished() const { return stream_.has_passed(slots_.at(collected_ % slots_.size()).done); }

std::vector<Sample> StepRing::collect() {
  const Slot& slot = slots_.at(collected_ % slots_.size());
  stream_.wait(slot.done);
  const Sample* results = results_of(collected_++);
  return {results, results + slot.samples};
}

}  // namespace yoke::cuda
