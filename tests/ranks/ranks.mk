# Programs that tests/end_to_end starts under mpirun.
TEST_PROGRAMS += $(addprefix $(BUILD)/tests/,job library fault.so unique-id-signed-char unique-id-unsigned-char)

$(BUILD)/tests/job: $(call objects,tests/ranks/job_test.cpp) $(CATCH_MAIN) $(CORE)
	@$(LINK) $(CATCH_LIBS)

$(BUILD)/tests/library: $(call objects,tests/ranks/library_test.cpp) $(CATCH_MAIN) $(BUILD)/lib/libyoke.so
	@$(LINK) $(CATCH_LIBS) -L$(BUILD)/lib -lyoke '-Wl,-rpath,$$ORIGIN/../lib'

$(BUILD)/tests/fault.so: tests/ranks/fault.cpp
	@mkdir -p $(@D) && $(CXX) -std=c++20 -Wall -Wextra -fPIC -shared $< -o $@ -ldl

$(BUILD)/tests/unique-id-%: tests/ranks/unique_id.cpp runtime/comm/mpi_group.cpp runtime/comm/communicator.cpp \
    $(wildcard runtime/comm/*.h)
	@$(LINK) $(YOKE_CPPFLAGS) -O0 -f$* $(filter %.cpp,$^) $(PACKAGE_LIBS)

# The engine's and the heartbeat's threads, on real ranks. ThreadSanitizer matches a suppression only against a stack
# that it still remembers.
.PHONY: test-ranks
test-ranks: $(BUILD)/tests/job $(BUILD)/tests/library
	TSAN_OPTIONS='history_size=7 suppressions="$(CURDIR)/tests/ranks/tsan.supp"' $(TEST_ENVIRONMENT) $(PYTHON) -m pytest \
	  -m 'not gpu' tests/end_to_end/test_ranks.py::test_job tests/end_to_end/test_library.py::test_api $(PYTEST_FLAGS)

ifneq ($(NVCC),)
TEST_PROGRAMS += $(BUILD)/tests/cuda-probe
$(call objects,tests/ranks/cuda_probe.cpp): YOKE_CPPFLAGS += $(CUDA_CPPFLAGS)
$(BUILD)/tests/cuda-probe: $(call objects,tests/ranks/cuda_probe.cpp) $(CORE)
	@$(LINK)
endif
