# CUDA build rules, included when nvcc is found.
# Machine code for each; the last also ships as PTX, which newer GPUs compile at start.
CUDA_ARCHS ?= 80 90
GENCODE := $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
           -gencode arch=compute_$(lastword $(CUDA_ARCHS)),code=compute_$(lastword $(CUDA_ARCHS))

$(BUILD)/obj/runtime/backend/cuda/%.o: YOKE_CPPFLAGS += $(CUDA_CPPFLAGS)

$(BUILD)/obj/%.cu.o: %.cu
	@mkdir -p $(@D) && echo "NVCC $<"
	@$(CCACHE) $(NVCC) -std=c++20 --expt-relaxed-constexpr -O3 -I. $(GENCODE) -Xcompiler -fPIC,-fvisibility=hidden,-Wall $(NVCCFLAGS) \
	  -MMD -MP -MF $(@:.o=.d) -c $< -o $@
