# NCCL's make interface: `make src.build` with these three variables gives include/ and lib/.
BUILDDIR ?= build
CUDA_HOME ?= /usr/local/cuda
NVCC_GENCODE ?= -gencode=arch=compute_90,code=sm_90

NVCC = $(CUDA_HOME)/bin/nvcc -ccbin $(CXX) $(NVCC_GENCODE)

.PHONY: src.build
src.build:
	mkdir -p $(BUILDDIR)/include $(BUILDDIR)/lib
	cp nccl.h $(BUILDDIR)/include
	$(NVCC) -shared -Xcompiler -fPIC -Xlinker -soname=libnccl.so.2 -L$(CUDA_HOME)/lib64 \
		nccl.cu -o $(BUILDDIR)/lib/libnccl.so.2.99.7
	ln -sf libnccl.so.2.99.7 $(BUILDDIR)/lib/libnccl.so.2
	ln -sf libnccl.so.2 $(BUILDDIR)/lib/libnccl.so
