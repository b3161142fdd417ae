# The runners of runner.cpp. BUILD is the folder for them.
CSRC := ../../csrc
SOURCES := $(wildcard $(CSRC)/*.h $(CSRC)/*/* *_shim/*) runner.cpp Makefile
FLAGS := -std=c++17 -I$(CSRC) -pthread -Wno-psabi
SANITISE := -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
CPU := runner.cpp $(addprefix $(CSRC)/cpu/,dispatch.cpp order.cpp planner.cpp)

# One instruction set's kernels serve for all three, so each runner compiles only its own.
ONLY = $(foreach isa,Baseline Avx2 Avx512,-Dk$(isa)Kernels=kKernels)

$(BUILD)/sanitised-baseline: $(SOURCES)
	$(CXX) $(FLAGS) $(SANITISE) $(ONLY) $(CPU) $(CSRC)/cpu/baseline.cpp -o $@

$(BUILD)/sanitised-avx2: $(SOURCES)
	$(CXX) $(FLAGS) $(SANITISE) $(ONLY) -mavx2 -mfma -mf16c $(CPU) $(CSRC)/cpu/avx2.cpp -o $@

$(BUILD)/emulated-avx512: $(SOURCES)
	$(CXX) $(FLAGS) $(SANITISE) $(ONLY) -Iavx512_shim $(CPU) $(CSRC)/cpu/avx512.cpp -o $@

$(BUILD)/aarch64: $(SOURCES)
	aarch64-linux-gnu-g++ $(FLAGS) -O2 -static $(CPU) $(CSRC)/cpu/baseline.cpp -o $@

$(BUILD)/emulated-cuda: $(SOURCES)
	$(CXX) $(FLAGS) $(SANITISE) -DRUN_CUDA -Icuda_shim runner.cpp cuda_shim/warps.cpp \
		-x c++ $(wildcard $(CSRC)/cuda/*.cu) -o $@
