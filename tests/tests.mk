# Test programs. Catch2 v2 and v3 both work: see tests/support/catch.h.
CATCH_LIBS := $(shell pkg-config --atleast-version=3 catch2 && pkg-config --libs catch2)
CATCH_MAIN := $(call objects,tests/support/catch_main.cpp)

$(BUILD)/obj/tests/%.o: YOKE_CXXFLAGS += -O0
$(BUILD)/obj/tests/kernels/support/%.o: YOKE_CXXFLAGS += $(OPTIMIZE)

$(BUILD)/tests/kernels: $(call objects,$(call sources,tests/kernels)) $(CATCH_MAIN) $(CORE)
	@$(LINK) $(CATCH_LIBS)

$(BUILD)/tests/unit: $(call objects,$(call sources,tests/unit)) $(CATCH_MAIN) $(FRONT_ENDS) $(LAUNCHER) $(CORE)
	@$(LINK) $(CATCH_LIBS)

# One folder of tests/unit alone, such as build/tests/unit-text.
.SECONDEXPANSION:
$(BUILD)/tests/unit-%: $$(call objects,$$(call sources,tests/unit/$$*)) $(CATCH_MAIN) $(FRONT_ENDS) $(LAUNCHER) $(CORE)
	@$(LINK) $(CATCH_LIBS)
