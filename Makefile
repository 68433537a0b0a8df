# Yoke's build. Sources are found by folder, so a new file needs no rule.
BUILD ?= build
OPTIMIZE ?= -O2
MPICXX ?= mpicxx
NVCC ?= $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
CCACHE ?= $(shell command -v ccache)

.DEFAULT_GOAL := all
.PHONY: all clean
.SECONDARY:

PACKAGES := yaml-cpp spdlog fmt hwloc libcurl libpcre2-8 libutf8proc libhwy
system_includes = $(patsubst -I%,-isystem %,$(1))
PACKAGE_FLAGS := $(call system_includes,$(shell pkg-config --cflags $(PACKAGES)) $(shell $(MPICXX) --showme:compile))
PACKAGE_LIBS := $(shell pkg-config --libs $(PACKAGES)) $(shell $(MPICXX) --showme:link) -pthread -ldl
YOKE_CPPFLAGS := -I. -DOMPI_SKIP_MPICXX $(PACKAGE_FLAGS) $(CPPFLAGS)
YOKE_CXXFLAGS := -std=c++20 $(OPTIMIZE) -fPIC -fvisibility=hidden -Wall -Wextra -Wno-missing-field-initializers $(CXXFLAGS)

sources = $(sort $(shell find $(1) -name '*.cpp' -o -name '*.cu'))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))

CUDA_SOURCES := $(call sources,kernels/cuda runtime/backend/cuda)
NO_CUDA_SOURCES := runtime/backend/cuda_absent.cpp
CLI_SOURCES := $(call sources,runtime/cli runtime/serve)
CORE_SOURCES := $(filter-out $(CLI_SOURCES) $(CUDA_SOURCES) $(NO_CUDA_SOURCES),$(call sources,kernels runtime))
LAUNCHER_SOURCES := $(call sources,launcher)

ifeq ($(NVCC),)
$(info No nvcc: building for the CPU only.)
CORE_SOURCES += $(NO_CUDA_SOURCES)
else
include kernels/cuda/cuda.mk
CORE_SOURCES += $(CUDA_SOURCES)
endif

LINK = mkdir -p $(@D) && $(CXX) $(YOKE_CXXFLAGS) $(LDFLAGS) -Wl,--as-needed -o $@ $^ $(CUDA_LIBS) $(PACKAGE_LIBS)
ARCHIVE = mkdir -p $(@D) && rm -f $@ && $(AR) rcsT $@ $^
CORE := $(BUILD)/obj/core.a
FRONT_ENDS := $(BUILD)/obj/front_ends.a
LAUNCHER := $(BUILD)/obj/launcher.a

all: $(BUILD)/bin/yoke $(BUILD)/bin/yokerun

$(BUILD)/obj/%.cpp.o: %.cpp
	@mkdir -p $(@D) && echo "CXX $<"
	@$(CCACHE) $(CXX) $(YOKE_CPPFLAGS) $(YOKE_CXXFLAGS) -MMD -MP -c $< -o $@

$(CORE): $(call objects,$(CORE_SOURCES))
	@$(ARCHIVE)
$(FRONT_ENDS): $(call objects,$(filter-out %/main.cpp,$(CLI_SOURCES)))
	@$(ARCHIVE)
$(LAUNCHER): $(call objects,$(filter-out %/main.cpp,$(LAUNCHER_SOURCES)))
	@$(ARCHIVE)

$(BUILD)/bin/yoke: $(call objects,runtime/cli/main.cpp) $(FRONT_ENDS) $(CORE)
	@$(LINK)
# yokerun also starts once for each rank, so it links as little as it can.
$(BUILD)/bin/yokerun: $(call objects,launcher/main.cpp $(addprefix runtime/base/,file.cpp strings.cpp table.cpp) \
    $(addprefix runtime/devices/,gpus.cpp host_report.cpp network.cpp)) $(LAUNCHER)
	@$(LINK)

include tests/tests.mk

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
