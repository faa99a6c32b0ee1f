# Builds the stand-in's library, and our CUDA module for the host. launch.py runs it in the build folder, and gives
# HERE, CSRC, TORCH, INCLUDES and SANITIZE.
COMPILE = g++ -w -std=c++20 -DNDEBUG -fPIC -fno-strict-aliasing -MMD -MP $(INCLUDES) -I. -c
# Products and sums are rounded once, as nvcc has them.
FMA = -march=native -ffp-contract=fast -fexpensive-optimizations
KERNELS = $(patsubst $(CSRC)/cuda/%.cu,%.o,$(wildcard $(CSRC)/cuda/*.cu))

_cuda.so: $(KERNELS) module.o libcuda.so.1
	g++ -shared $(SANITIZE) $^ -o $@.new && mv $@.new $@
$(KERNELS): %.o: $(CSRC)/cuda/%.cu
	$(COMPILE) -O1 $(FMA) $(SANITIZE) -include $(HERE)/host_kernels.h -xc++ $< -o $@
module.o: $(CSRC)/cuda/module.cpp
	$(COMPILE) $(if $(SANITIZE),-O0,-O2) -fvisibility=hidden $< -o $@

libcuda.so.1: machine.o runtime.o driver.o
	g++ -shared -Wl,-soname,$@ $^ -o $@.new && mv $@.new $@
machine.o runtime.o driver.o: %.o: $(HERE)/%.cpp cublas_names.h
	$(COMPILE) -O1 $< -o $@
cublas_names.h:
	nm -Du $(TORCH)/lib/libtorch_cuda.so | grep -oP '\bcublas\w+' \
	  | grep -vxE 'cublasCreate_v2|cublasLtCreate|cublasLtMatmulAlgoGetHeuristic' | sed 's/.*/NOTHING(&)/' > $@

-include *.d
