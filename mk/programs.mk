# yoke, yokerun and libyoke.
MPICXX ?= mpicxx
PKG_CONFIG ?= pkg-config
CCACHE ?= $(shell command -v ccache)

.PHONY: all FORCE
.SECONDARY:
.DELETE_ON_ERROR:

PACKAGES := yaml-cpp fmt hwloc libcurl libpcre2-8 libutf8proc libhwy libxxhash libcrypto
MPI_CFLAGS ?= $(shell $(MPICXX) --showme:compile 2>/dev/null)
MPI_LIBS ?= $(shell $(MPICXX) --showme:link 2>/dev/null)
system_includes = $(patsubst -I%,-isystem %,$(1))
PACKAGE_FLAGS := $(call system_includes,$(shell $(PKG_CONFIG) --silence-errors --cflags $(PACKAGES)) $(MPI_CFLAGS))
PACKAGE_LIBS := $(shell $(PKG_CONFIG) --silence-errors --libs $(PACKAGES)) $(MPI_LIBS) -pthread -ldl -lrt
YOKE_CPPFLAGS := -I. -DOMPI_SKIP_MPICXX $(PACKAGE_FLAGS) $(CPPFLAGS)
YOKE_CXXFLAGS := -std=c++20 $(OPTIMIZE) -fPIC -fvisibility=hidden -Wall -Wextra -Wno-missing-field-initializers $(CXXFLAGS)
MISSING = $(strip $(foreach package,$(PACKAGES),$(shell $(PKG_CONFIG) --exists $(package) || echo $(package))) \
  $(if $(MPI_LIBS),,Open MPI) $(if $(NVCC),$(if $(NCCL_VERSION),,NCCL>=2.27.3)))

sources = $(sort $(shell find $(1) -name '*.cpp' -o -name '*.cu' 2>/dev/null))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))

# The kernels' planners need no CUDA, and are tested in every build.
CUDA_SOURCES := $(filter-out %/plan.cpp,$(call sources,kernels/cuda runtime/backend/cuda))
NO_CUDA_SOURCES := runtime/backend/cuda_absent.cpp
CLI_SOURCES := $(call sources,runtime/batch runtime/cli runtime/serve)
CORE_SOURCES := $(filter-out $(CLI_SOURCES) $(CUDA_SOURCES) $(NO_CUDA_SOURCES),$(call sources,kernels runtime))
LAUNCHER_SOURCES := $(call sources,launcher)

ifeq ($(NVCC),)
CORE_SOURCES += $(NO_CUDA_SOURCES)
else
include mk/cuda.mk
CORE_SOURCES += $(CUDA_SOURCES)
endif

# Ranks compare the linker's build id before they start.
LINK = mkdir -p $(@D) && $(CXX) $(YOKE_CXXFLAGS) $(LDFLAGS) -Wl,--as-needed,--build-id -o $@ $(filter %.o %.a,$^) \
  $(CUDA_LIBS) $(PACKAGE_LIBS) $(LDLIBS)
# In a thin archive that is named by an absolute path, ar leaves relative members where no linker finds them.
ARCHIVE = mkdir -p $(@D) && rm -f $@ && $(AR) rcsT $@ $(if $(filter /%,$@),$(abspath $(filter %.o,$^)),$(filter %.o,$^))
CORE := $(BUILD)/obj/core.a
FRONT_ENDS := $(BUILD)/obj/front_ends.a
LAUNCHER := $(BUILD)/obj/launcher.a
SONAME := libyoke.so.0

all: $(BUILD)/bin/yoke $(BUILD)/bin/yokerun $(BUILD)/lib/libyoke.so $(BUILD)/lib/pkgconfig/yoke.pc

# These files change only when their text does, so new flags recompile and a new list of sources relinks.
record = mkdir -p $(@D) && echo '$(subst ','\'',$(1))' > $@.new && { cmp -s $@.new $@ && rm $@.new || mv $@.new $@; }
COMPILE_SETTINGS := $(CXX) $(YOKE_CPPFLAGS) $(YOKE_CXXFLAGS)
$(BUILD)/obj/compile_settings: FORCE
	$(if $(MISSING),$(error Not found: $(MISSING). Run `make setup`, or see docs/building.md))
	@$(if $(NVCC),,echo 'No nvcc: building for the CPU only.' &&) $(call record,$(COMPILE_SETTINGS))
$(BUILD)/obj/link_settings: FORCE
	@$(call record,$(CORE_SOURCES) $(CLI_SOURCES) $(LAUNCHER_SOURCES) $(LDFLAGS) $(CUDA_LIBS) $(PACKAGE_LIBS) $(LDLIBS))
$(BUILD)/obj/cuda_settings: FORCE | $(BUILD)/obj/compile_settings
	@$(call record,$(NVCC) $(CUDA_VERSION) $(NCCL_VERSION) $(CUDA_ARCHS) $(NVCCFLAGS))
$(call objects,$(CUDA_SOURCES)): $(BUILD)/obj/cuda_settings

$(BUILD)/obj/%.cpp.o: %.cpp $(BUILD)/obj/compile_settings
	@mkdir -p $(@D) && echo "CXX $<"
	@$(CCACHE) $(CXX) $(YOKE_CPPFLAGS) $(YOKE_CXXFLAGS) -MMD -MP -c $< -o $@

$(CORE): $(call objects,$(CORE_SOURCES))
$(FRONT_ENDS): $(call objects,$(filter-out %/main.cpp,$(CLI_SOURCES)))
$(LAUNCHER): $(call objects,$(filter-out %/main.cpp,$(LAUNCHER_SOURCES)))
$(CORE) $(FRONT_ENDS) $(LAUNCHER): $(BUILD)/obj/link_settings
	@$(ARCHIVE)

$(BUILD)/bin/yoke: $(call objects,runtime/cli/main.cpp) $(FRONT_ENDS) $(CORE)
	@$(LINK)
# yokerun also starts once for each rank, so it links as little as it can.
$(BUILD)/bin/yokerun: $(call objects,launcher/main.cpp $(addprefix runtime/base/,file.cpp strings.cpp table.cpp) \
    $(addprefix runtime/devices/,gpus.cpp host_report.cpp mpi_settings.cpp network.cpp)) $(LAUNCHER)
	@$(LINK)

$(BUILD)/lib/$(SONAME): $(call objects,$(call sources,runtime/api)) $(CORE) mk/libyoke.map
	@$(LINK) -shared -Wl,-soname,$(SONAME),--no-undefined,--version-script=mk/libyoke.map
$(BUILD)/lib/libyoke.so: $(BUILD)/lib/$(SONAME)
	@ln -sf $(SONAME) $@

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
