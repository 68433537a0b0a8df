# `make fuzz-NAME` runs tests/fuzz/NAME.cpp under libFuzzer, ASan and UBSan, and `make fuzz` runs each in turn.
# It starts from tests/fuzz/NAME.seeds/ and tests/fuzz/NAME.dict, where those exist.
FUZZ_SECONDS ?= 60
FUZZERS := $(basename $(notdir $(wildcard tests/fuzz/*.cpp)))
FUZZ_BUILD := $(BUILD)/fuzz
.PHONY: fuzz fuzzers

fuzz: $(FUZZERS:%=fuzz-%)

# No parser reaches the kernels, and clang takes minutes to instrument their unrolled loops.
$(BUILD)/obj/kernels/%.o: YOKE_CXXFLAGS += $(KERNEL_FLAGS)

fuzzers:
	@$(MAKE) BUILD=$(FUZZ_BUILD) NVCC= CXX=clang++ OPTIMIZE=-O1 KERNEL_FLAGS='-O0 -fno-sanitize=all -DHWY_COMPILE_ONLY_STATIC' \
	  CXXFLAGS='$(ADDRESS_SANITIZER) -fsanitize=fuzzer-no-link' $(FUZZERS:%=$(FUZZ_BUILD)/tests/fuzz_%)

$(BUILD)/tests/fuzz_%: $(call objects,tests/fuzz/%.cpp) $(FRONT_ENDS) $(LAUNCHER) $(CORE)
	@$(LINK) -fsanitize=fuzzer

fuzz-%: fuzzers
	@mkdir -p $(FUZZ_BUILD)/corpus/$*
	$(FUZZ_BUILD)/tests/fuzz_$* -max_total_time=$(FUZZ_SECONDS) -timeout=10 -verbosity=0 -print_final_stats=1 \
	  -artifact_prefix=$(FUZZ_BUILD)/$*- $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) $(FUZZ_FLAGS) \
	  $(FUZZ_BUILD)/corpus/$* $(wildcard tests/fuzz/$*.seeds)
