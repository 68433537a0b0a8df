// The dense or all-FP8 projection of hundreds of rows on Hopper, where arithmetic is the cost. A block fills a
// multiprocessor and computes tiles of up to 256 input rows by kWidth weight rows. One warp streams both operands into
// shared memory, 64 columns a stage, and two warpgroups multiply.
#include <algorithm>

#include "kernels/cuda/projection/epilogue.cuh"
#include "kernels/cuda/staging.cuh"
#include "kernels/cuda/tma.cuh"

#if !YOKE_WGMMA
#pragma nv_diag_suppress 177  // The kernel is empty here, so most of this file goes unused.
#endif

namespace yoke::cuda {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kPanelRowBytes = 128;
constexpr int kMaxStages = 8, kSharedBytes = 227 * 1024;

struct alignas(1024) Shared {
  uint4 staging[kConsumerWarps][kStagingVectors];
  Barrier filled[kMaxStages], released[kMaxStages];
  // The stages follow, each with its weights and then its inputs.
};

struct Tiling {
  int width;
  int bands;
  int row_tiles;
  int splits;
  int weight_tiles;  // Of one block of a cluster.
  int cluster;

  [[nodiscard]] constexpr int turns() const { return row_tiles * splits * weight_tiles; }
  [[nodiscard]] constexpr int stage_bytes() const { return (width + bands * kBandRows) * kPanelRowBytes; }
};

struct Work {
  CUtensorMap weight_map, input_map;
  Tiling tiling;
  int stages;
  int tile_outputs;  // Under the gate, half of the width: a tile takes that many rows from each half of the weights.
  int panels;
  int rows;
  int outputs;
  const void* bias;
  const float *weight_scales, *input_scales;  // Of FP8 operands.
  Epilogue::Kind kind;                        // Not rotated.
  Rows output;                                // Split s stores input row r as row s * rows + r.
  Activation activation;
};

#if YOKE_WGMMA

// Neighbours in time share weights, so that those come from memory once.
struct Tile {
  unsigned turn;
  int first_row, first_output, split, panel, end_panel;

  __device__ Tile(const Work& work, unsigned turn) : turn(turn) {
    const Tiling& tiling = work.tiling;
    const unsigned row_tiles = tiling.row_tiles, weight_tiles = tiling.weight_tiles, splits = tiling.splits;
    const unsigned rest = turn / row_tiles;
    first_row = turn % row_tiles * tiling.bands * kBandRows;
    first_output = (rest % weight_tiles * tiling.cluster + blockIdx.x % tiling.cluster) * work.tile_outputs;
    split = rest / weight_tiles;
    panel = work.panels * split / splits;
    end_panel = work.panels * (split + 1) / splits;
  }
  __device__ explicit Tile(const Work& work) : Tile(work, blockIdx.x / work.tiling.cluster) {}

  __device__ bool exists(const Work& work) const { return split < work.tiling.splits; }
  __device__ Tile next(const Work& work) const { return {work, turn + gridDim.x / work.tiling.cluster}; }
};

__device__ uint4* stage_memory(const Work& work, Shared& shared, const Cursor& at) {
  return reinterpret_cast<uint4*>(&shared + 1) + at.stage * (work.tiling.stage_bytes() / 16);
}

// Fills the stages in turn. One whole warp calls it.
struct Producer {
  const Work& work;
  Shared& shared;
  Tile tile{work};
  Cursor at;

  __device__ void fetch_weights() const {
    Barrier& landed = shared.filled[at.stage];
    landed.arrive_expecting(work.tiling.stage_bytes());
    if (work.tiling.row_tiles == 1) {
      tma_load<true>(stage_memory(work, shared, at), work.weight_map, tile.first_output, tile.panel, landed);
    } else {
      tma_load<false>(stage_memory(work, shared, at), work.weight_map, tile.first_output, tile.panel, landed);
    }
  }

  __device__ void fetch_inputs() const {
    const Tiling& tiling = work.tiling;
    const int row = blockIdx.x % tiling.cluster * tiling.bands * kBandRows / tiling.cluster;
    tma_multicast(stage_memory(work, shared, at) + (tiling.width + row) * 8, work.input_map, tile.first_row + row,
                  tile.panel, shared.filled[at.stage], tiling.cluster);
  }

  __device__ void advance() {
    at.advance(work.stages);
    if (++tile.panel == tile.end_panel) tile = tile.next(work);
  }

  // The first weights come before the previous kernel ends.
  __device__ void begin() {
#pragma unroll 1
    for (Producer early = *this; early.at.lap == 0 && early.tile.exists(work); early.advance()) {
      if (is_elected()) early.fetch_weights();
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (; at.lap == 0 && tile.exists(work); advance()) {
      if (is_elected()) fetch_inputs();
    }
  }

  __device__ void refill() {
    if (!tile.exists(work)) return;
    shared.released[at.stage].wait(at.lap - 1);
    if (is_elected()) fetch_weights(), fetch_inputs();
    advance();
  }
};

template <class T, bool kProduces, int kBands, int kCount>
__device__ __forceinline__ void multiply_panels(const Work& work, Shared& shared, Producer& producer, Cursor& at,
                                                int panels, int warp, float4 (&sums)[kBands][kCount]) {
  const auto release = [&](int stage) {
    shared.released[stage].arrive_in_cluster(work.tiling.cluster);
    if (kProduces && warp == 0) producer.refill();
  };
  int previous = -1;
#pragma unroll
  for (int band = 0; band < kBands; ++band) pin(sums[band]);
#pragma unroll 1
  for (int panel = 0; panel < panels; ++panel, at.advance(work.stages)) {
    const std::uint64_t weights = smem_descriptor(stage_memory(work, shared, at), 0, 1024);
    const std::uint64_t inputs = weights + (8 * kCount + warp / 4 * kBandRows) * 8;
    shared.filled[at.stage].wait(at.lap);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kPanel / 16 * kBands; ++i) {
      const int band = i % kBands, vector = i / kBands * 2;
      wgmma<T>(sums[band], inputs + 2 * band * kBandRows * 8 + vector, weights + vector);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (previous >= 0) release(previous);
    previous = at.stage;
  }
  wgmma_wait<0>();
#pragma unroll
  for (int band = 0; band < kBands; ++band) pin(sums[band]);
  release(previous);
}

// The weight row of a lane's first value in result i.
template <int kCount>
__device__ int weight_row(const Work& work, const Tile& tile, int i) {
  const bool is_up = work.kind == Epilogue::Kind::gated && i >= kCount / 2;
  return min(tile.first_output + 8 * (is_up ? i - kCount / 2 : i), work.outputs - 8) + is_up * work.outputs +
         threadIdx.x % 4 * 2;
}

template <int kBands, int kCount>
__device__ void apply_scales(const Work& work, const Tile& tile, int warp, float4 (&sums)[kBands][kCount]) {
  float2 of_rows[kBands];
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const int row = tile.first_row + 2 * band * kBandRows + 16 * warp + threadIdx.x % 32 / 4;
    of_rows[band] = {work.input_scales[min(row, work.rows - 1)], work.input_scales[min(row + 8, work.rows - 1)]};
  }
  // The sums leave few registers, so the lanes of row g load the scales of results g, g + 8 and so on for all.
  float2 of_weights[ceil_div(kCount, 8)];
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    const int result = min(i + static_cast<int>(threadIdx.x) % 32 / 4, kCount - 1);
    of_weights[i / 8] = *reinterpret_cast<const float2*>(work.weight_scales + weight_row<kCount>(work, tile, result));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int holder = i % 8 * 4 + threadIdx.x % 4;
    const float2 by{__shfl_sync(kAllLanes, of_weights[i / 8].x, holder),
                    __shfl_sync(kAllLanes, of_weights[i / 8].y, holder)};
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      float4& sum = sums[band][i];
      const float2 row = of_rows[band];
      sum = {sum.x * row.x * by.x, sum.y * row.x * by.y, sum.z * row.y * by.x, sum.w * row.y * by.y};
    }
  }
}

template <class T, int kBands, int kCount>
__device__ void add_bias(const Work& work, const Tile& tile, float4 (&sums)[kBands][kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float2 bias = unpack<T>(static_cast<const unsigned*>(work.bias)[weight_row<kCount>(work, tile, i) / 2]);
#pragma unroll
    for (auto& band : sums) band[i] = {band[i].x + bias.x, band[i].y + bias.y, band[i].z + bias.x, band[i].w + bias.y};
  }
}

// Warpgroup g takes bands g and g + 2.
template <class T, class Operand, int kWidth, int kBands, bool kProduces>
__device__ void multiply_tiles(const Work& work, Shared& shared, Producer& producer, int warp) {
  constexpr int kCount = kWidth / 8;
  Cursor at;
#pragma unroll 1
  for (Tile tile(work); tile.exists(work); tile = tile.next(work)) {
    float4 sums[kBands][kCount] = {};
    multiply_panels<Operand, kProduces>(work, shared, producer, at, tile.end_panel - tile.panel, warp, sums);
    if constexpr (std::is_same_v<Operand, E4m3>) apply_scales(work, tile, warp, sums);
    if (work.bias != nullptr && tile.split == 0) add_bias<T>(work, tile, sums);
    const auto store = [&]<class Element, int kResults>(Element, std::integral_constant<int, kResults>, auto result) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const int row = tile.first_row + 2 * band * kBandRows + 16 * warp;
        Element* first = static_cast<Element*>(work.output.data) + tile.first_output +
                         static_cast<std::size_t>(tile.split * work.rows + row) * work.output.stride;
        store_results<kResults>(first, work.output.stride, work.rows - row, work.outputs - tile.first_output,
                                {shared.staging[warp]}, [&](int i) { return result(sums[band], i); });
      }
    };
    const auto plain = [](const float4(&band)[kCount], int i) { return band[i]; };
    if (work.kind == Epilogue::Kind::gated) {
      store(T{}, std::integral_constant<int, kCount / 2>{}, [&](const float4(&band)[kCount], int i) {
        const float4 gate = band[i], up = band[kCount / 2 + i];
        const Activation& unit = work.activation;
        return float4{opening(unit, gate.x) * up.x, opening(unit, gate.y) * up.y, opening(unit, gate.z) * up.z,
                      opening(unit, gate.w) * up.w};
      });
    } else if (work.kind == Epilogue::Kind::float32) {
      store(float{}, std::integral_constant<int, kCount>{}, plain);
    } else {
      store(T{}, std::integral_constant<int, kCount>{}, plain);
    }
  }
}

#endif

constexpr int threads_for(int width) { return (kConsumerWarps + (has_producer_warp(width) ? 4 : 0)) * 32; }

template <class T, class Operand, int kWidth>
__global__ void __launch_bounds__(threads_for(kWidth), 1) large_kernel(const __grid_constant__ Work work) {
#if YOKE_WGMMA
  constexpr bool kProduces = !has_producer_warp(kWidth);
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) prefetch_tensor_map(work.weight_map), prefetch_tensor_map(work.input_map);
  if (threadIdx.x < work.stages) {
    shared.filled[threadIdx.x].initialize(1);
    shared.released[threadIdx.x].initialize(kConsumerWarps * work.tiling.cluster);
    fence_async_proxy();
  }
  work.tiling.cluster > 1 ? await_cluster_barriers() : __syncthreads();
  Producer producer{work, shared};
  if (!kProduces && warp >= kConsumerWarps) {
    release_registers<40>();
    if (warp == kConsumerWarps) {
      producer.begin();
      while (producer.tile.exists(work)) producer.refill();
    }
  } else {
    if (!kProduces) take_registers<232>();
    if (kProduces && warp == 0) producer.begin();
    wait_for_previous_kernel();
    release_next_kernel();
    if (warp / 4 + 2 < work.tiling.bands) {
      multiply_tiles<T, Operand, kWidth, 2, kProduces>(work, shared, producer, warp);
    } else {
      multiply_tiles<T, Operand, kWidth, 1, kProduces>(work, shared, producer, warp);
    }
    if (work.tiling.cluster > 1) leave_cluster();
  }
#endif
}

template <class T, class Operand, std::size_t... kIndex>
auto kernel_of(int width, std::index_sequence<kIndex...> /*widths*/) {
  void (*found)(Work) = nullptr;
  ((found = width == kLargeWidths[kIndex] ? large_kernel<T, Operand, kLargeWidths[kIndex]> : found), ...);
  return found;
}

}  // namespace

void project_large(const Launch& launch, const Projection& projection) {
  const auto& [plan, weights, input, epilogue, input_scales] = projection;
  const int cluster = large_cluster(plan.tile_width);
  const Tiling tiling{.width = plan.tile_width,
                      .bands = plan.tile_rows / kBandRows,
                      .row_tiles = ceil_div(input.count, plan.tile_rows),
                      .splits = plan.splits,
                      .weight_tiles = ceil_div(weights.rows, cluster * plan.tile_width),
                      .cluster = cluster};
  const int halves = epilogue.kind == Epilogue::Kind::gated ? 2 : 1, outputs = weights.rows / halves;
  const std::size_t row_bytes = weights.row_bytes();
  const int panels = row_bytes / kPanelRowBytes;
  const Work work{
      .weight_map = make_tensor_map(weights.values, {{{outputs, row_bytes, tiling.width / halves},
                                                      {panels, kPanelRowBytes, 1},
                                                      {halves, outputs * row_bytes, halves}}}),
      .input_map = make_tensor_map(input.data, {{{input.count, std::size_t{2} * input.stride, plan.tile_rows / cluster},
                                                 {panels, kPanelRowBytes, 1},
                                                 {1, kPanelRowBytes, 1}}}),
      .tiling = tiling,
      .stages = std::min<int>(kMaxStages, (kSharedBytes - sizeof(Shared)) / tiling.stage_bytes()),
      .tile_outputs = tiling.width / halves,
      .panels = panels,
      .rows = input.count,
      .outputs = outputs,
      .bias = weights.bias,
      .weight_scales = reinterpret_cast<const float*>(weights.groups),
      .input_scales = input_scales,
      .kind = epilogue.kind,
      .output = epilogue.output,
      .activation = epilogue.activation};
  const bool fp8 = plan.quantizes_input;
  with_element(launch.dtype, [&]<class T>(T) {
    constexpr std::make_index_sequence<std::size(kLargeWidths)> kWidths;
    start_clusters(launch,
                   fp8 ? kernel_of<__nv_bfloat16, E4m3>(tiling.width, kWidths) : kernel_of<T, T>(tiling.width, kWidths),
                   cluster * std::min(tiling.turns(), std::max(launch.multiprocessors / cluster, 1)), cluster,
                   threads_for(tiling.width), sizeof(Shared) + work.stages * tiling.stage_bytes(), work);
  });
}

}  // namespace yoke::cuda
