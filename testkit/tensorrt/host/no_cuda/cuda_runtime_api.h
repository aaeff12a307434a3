// All that TensorRT's headers need of CUDA, for builds over the emulator.
#pragma once

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
