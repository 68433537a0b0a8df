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
