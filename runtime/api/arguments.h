#pragma once
// Turns the C API's structs into the engine's. All of these throw InputError.
#include "runtime/engine/engine.h"
#include "runtime/include/yoke.h"

namespace yoke {

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw InputError(std::string(name) + " is null");
  return *pointer;
}

JobOptions to_job_options(const yoke_options* given);
EngineOptions to_engine_options(const yoke_options* given);
Request to_request(const yoke_request* given, const Engine& engine);

}  // namespace yoke
