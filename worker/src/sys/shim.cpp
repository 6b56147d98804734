// The parts of libtorch that tch does not expose: switches, streams, graphs and generators.
//
// An exception that reaches Rust aborts the process, so every function returns null or the text
// of what it caught.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/headeronly/version.h>

#include <string>

namespace {

template <typename Body>
const char* caught(Body body) noexcept {
    thread_local std::string text;
    try {
        body();
        return nullptr;
    } catch (const std::exception& error) {
        text = error.what();
    } catch (...) {
        text = "an unknown C++ exception";
    }
    return text.c_str();
}

}  // namespace

extern "C" {

const char* crynux_torch_version() { return TORCH_VERSION; }

const char* crynux_use_stock_settings() {
    return caught([] {
        auto& context = at::globalContext();
        context.setDeterministicAlgorithms(true, /*warn_only=*/true);
        context.setDeterministicCuDNN(true);
        context.setBenchmarkCuDNN(false);
        context.setAllowTF32CuBLAS(false);
        context.setAllowTF32CuDNN(false);
        // Filling fresh memory costs a kernel an allocation and moves no bit.
        context.setDeterministicFillUninitializedMemory(false);
        // cuDNN's attention gives other bits from one identical call to the next.
        context.setSDPUseCuDNN(false);
    });
}

const char* crynux_allow_tf32_convolutions(bool allow) {
    return caught([&] { at::globalContext().setAllowTF32CuDNN(allow); });
}

const char* crynux_stream_new(void** stream) {
    return caught([&] {
        at::globalContext().lazyInitDevice(at::kCUDA);
        *stream = c10::cuda::getStreamFromPool().stream();
    });
}

const char* crynux_stream_use(void* stream) {
    return caught([&] {
        auto raw = static_cast<cudaStream_t>(stream);
        c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal(raw, 0));
    });
}

const char* crynux_release_cached_memory() {
    return caught([] { c10::cuda::CUDACachingAllocator::emptyCache(); });
}

const char* crynux_pinned_bytes(int64_t size, at::Tensor** tensor) {
    return caught([&] { *tensor = new at::Tensor(at::empty({size}, at::dtype(at::kByte).pinned_memory(true))); });
}

const char* crynux_generator_new(bool cuda, uint64_t seed, at::Generator** generator) {
    return caught([&] {
        auto made = cuda ? at::cuda::detail::createCUDAGenerator(0) : at::detail::createCPUGenerator();
        made.set_current_seed(seed);
        *generator = new at::Generator(made);
    });
}

const char* crynux_generator_exponential(at::Generator* generator, const at::Tensor* tensor) {
    return caught([&] { tensor->exponential_(1, *generator); });
}

const char* crynux_generator_normal(at::Generator* generator, const at::Tensor* tensor) {
    return caught([&] { tensor->normal_(0, 1, *generator); });
}

void crynux_generator_free(at::Generator* generator) { delete generator; }

// Starts a capture that shares the memory pool of `sibling`, or has its own if that is null.
const char* crynux_graph_begin(at::cuda::CUDAGraph* sibling, at::cuda::CUDAGraph** graph) {
    return caught([&] {
        auto made = std::make_unique<at::cuda::CUDAGraph>();
        auto pool = sibling ? sibling->pool() : at::cuda::graph_pool_handle();
        // Other threads wait on events and abort communicators while this one captures.
        made->capture_begin(pool, cudaStreamCaptureModeRelaxed);
        *graph = made.release();
    });
}

const char* crynux_graph_end(at::cuda::CUDAGraph* graph) {
    return caught([&] { graph->capture_end(); });
}

const char* crynux_graph_replay(at::cuda::CUDAGraph* graph) {
    return caught([&] { graph->replay(); });
}

void crynux_graph_free(at::cuda::CUDAGraph* graph) { delete graph; }

}  // extern "C"
