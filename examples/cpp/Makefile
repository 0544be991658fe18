# Python only says where its packages lie. Set TVM and FFI to build without it.
PYTHON ?= python
folder_of = $(shell "$(PYTHON)" -c "import importlib.util as u; \
  print(u.find_spec('$(1)').submodule_search_locations[0])")
TVM ?= $(call folder_of,tvm)
FFI ?= $(call folder_of,tvm_ffi)
CUDART ?= $(TVM)/../nvidia/cu13/lib:/usr/local/cuda/lib64
CXXFLAGS ?= -O2 -Wall

# Without new dtags, the path also serves TVM's CUDA library, which has none of its own.
run_model: run_model.cc weights.h safetensors.h
	$(CXX) -std=c++17 $(CXXFLAGS) -isystem "$(FFI)/include" $< -o $@ \
	  -L"$(TVM)/lib" -L"$(FFI)/lib" -Wl,--no-as-needed -ltvm_runtime -ltvm_ffi -ldl \
	  -Wl,--disable-new-dtags,-rpath,"$(TVM)/lib:$(FFI)/lib:$(CUDART)"
