// Norms, gates and sums for activations with their channels last. Arithmetic is in float32, and
// no atomic is used, so the same input gives the same bits.
#include "common.cuh"

typedef Pack<PACK> Values;

__device__ inline void begin() {
    launch_dependents();
    await_inputs();
}

// A group norm is three kernels. The first and the last give a block one strip of channels (x) in
// one slice of the pixels (y) of one image (z).
struct Slicing {
    int pixels, channels, slice_pixels, slices;

    __device__ int length(int slice) const { return min(slice_pixels, pixels - slice * slice_pixels); }
};

constexpr int STRIP_LANES = STRIP_CHANNELS / PACK;
constexpr int STRIP_ROWS = THREADS / STRIP_LANES;
// Loads that a thread has in flight.
constexpr int DEPTH = 4;

struct Strip {
    int row, channel, length, stride;
    // The offset of this thread's channels in the slice's first pixel.
    size_t start;

    __device__ Strip(Slicing shape)
        : row(threadIdx.x / STRIP_LANES),
          channel(blockIdx.x * STRIP_CHANNELS + threadIdx.x % STRIP_LANES * PACK),
          length(shape.length(blockIdx.y)),
          stride(shape.channels),
          start(((size_t)blockIdx.z * shape.pixels + blockIdx.y * shape.slice_pixels) * stride + channel) {}

    // Calls `body` with the values and the index of each of this thread's pixels.
    template <typename Body>
    __device__ void each(const Value* image, Body body) const {
        for (int first = row; first < length; first += DEPTH * STRIP_ROWS) {
            auto in_flight = [&](auto step) {
#pragma unroll
                for (int i = 0; i < DEPTH; i++) {
                    const int pixel = first + i * STRIP_ROWS;
                    if (pixel < length) step(i, start + (size_t)pixel * stride);
                }
            };
            Values loaded[DEPTH];
            in_flight([&](int i, size_t index) { loaded[i] = Values::at(image + index); });
            in_flight([&](int i, size_t index) { body(loaded[i], index); });
        }
    }
};

struct alignas(8) Moments {
    float mean, squared_deviations;
};

// `moments` is [batch, slices, channels]. Sums are of distances from the slice's first pixel, since
// plain squares would cancel where a mean is far above the spread.
extern "C" __global__ void __launch_bounds__(THREADS)
group_norm_moments(Slicing shape, const Value* image, Moments* moments) {
    begin();
    __shared__ float sums[STRIP_ROWS][STRIP_CHANNELS + 1], squares[STRIP_ROWS][STRIP_CHANNELS + 1];
    const Strip strip(shape);
    const int column = strip.channel % STRIP_CHANNELS;
    if (strip.channel < shape.channels) {
        const Values origin = Values::at(image + strip.start);
        float sum[PACK] = {}, square[PACK] = {};
        strip.each(image, [&](const Values& values, size_t) {
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                const float distance = values[i] - origin[i];
                sum[i] += distance;
                square[i] = fmaf(distance, distance, square[i]);
            }
        });
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            sums[strip.row][column + i] = sum[i];
            squares[strip.row][column + i] = square[i];
        }
    }
    __syncthreads();

    const int channel = blockIdx.x * STRIP_CHANNELS + threadIdx.x;
    if (threadIdx.x >= STRIP_CHANNELS || channel >= shape.channels) return;
    float sum = 0.f, square = 0.f;
#pragma unroll
    for (int row = 0; row < STRIP_ROWS; row++) {
        sum += sums[row][threadIdx.x];
        square += squares[row][threadIdx.x];
    }
    const float origin = widen(image[strip.start - strip.channel + channel]);
    const float distance = sum / strip.length;
    moments[(blockIdx.z * shape.slices + blockIdx.y) * shape.channels + channel] =
        Moments{origin + distance, fmaf(-sum, distance, square)};
}

// The affine map that a norm applies to one channel of one image.
struct alignas(8) Coefficients {
    float slope, offset;
};

// One block per group (x) of an image (z). `coefficients` is [batch, channels].
extern "C" __global__ void __launch_bounds__(THREADS)
group_norm_coefficients(Slicing shape, const Moments* moments, const Value* shift, int shift_stride,
             const Value* weight, const Value* bias, float epsilon, Coefficients* coefficients) {
    begin();
    const int width = shape.channels / gridDim.x, first = blockIdx.x * width;
    auto shift_of = [&](int channel) {
        return shift ? widen(shift[blockIdx.z * shift_stride + channel]) : 0.f;
    };
    auto mean_of = [&](auto term) {
        float sum = 0.f;
#pragma unroll 4
        for (int part = threadIdx.x; part < shape.slices * width; part += THREADS) {
            const int slice = part / width, channel = first + part % width;
            Moments own = moments[(blockIdx.z * shape.slices + slice) * shape.channels + channel];
            own.mean += shift_of(channel);
            sum += term(own, (float)shape.length(slice));
        }
        return block_sum(sum) / ((float)shape.pixels * width);
    };
    const float mean = mean_of([](Moments own, float count) { return count * own.mean; });
    const float variance = mean_of([&](Moments own, float count) {
        return fmaf(count * (own.mean - mean), own.mean - mean, own.squared_deviations);
    });
    for (int channel = first + threadIdx.x; channel < first + width; channel += THREADS) {
        const float slope = widen(weight[channel]) * rsqrtf(variance + epsilon);
        coefficients[blockIdx.z * shape.channels + channel] =
            Coefficients{slope, fmaf(shift_of(channel) - mean, slope, widen(bias[channel]))};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
group_norm_apply(Slicing shape, const Value* image, const Coefficients* coefficients, int then_silu, Value* output) {
    begin();
    const Strip strip(shape);
    if (strip.channel >= shape.channels) return;
    Coefficients own[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++) own[i] = coefficients[blockIdx.z * shape.channels + strip.channel + i];
    strip.each(image, [&](const Values& values, size_t index) {
        Values result;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float normal = fmaf(values[i], own[i].slope, own[i].offset);
            result.values[i] = narrow(then_silu ? __fdividef(normal, 1.f + __expf(-normal)) : normal);
        }
        result.store(output + index);
    });
}

// One warp per row. `delta` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
add_and_layer_norm(Value* hidden, const Value* delta, const Value* weight, const Value* bias,
                   float epsilon, int rows, int width, Value* output) {
    begin();
    constexpr int LANE_PACKS = MAX_LAYER_NORM_WIDTH / (32 * PACK);
    const int row = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    auto each = [&](auto body) {
#pragma unroll
        for (int pack = 0; pack < LANE_PACKS; pack++) {
            const int column = (pack * 32 + threadIdx.x % 32) * PACK;
            if (column < width) body(pack, column, (size_t)row * width + column);
        }
    };
    Values values[LANE_PACKS], added[LANE_PACKS];
    each([&](int pack, int, size_t index) { values[pack] = Values::at(hidden + index); });
    if (delta) {
        each([&](int pack, int, size_t index) { added[pack] = Values::at(delta + index); });
        each([&](int pack, int, size_t index) {
#pragma unroll
            for (int i = 0; i < PACK; i++) values[pack].values[i] = narrow(values[pack][i] + added[pack][i]);
            values[pack].store(hidden + index);
        });
    }
    auto mean_of = [&](auto term) {
        float sum = 0.f;
        each([&](int pack, int, size_t) {
#pragma unroll
            for (int i = 0; i < PACK; i++) sum += term(values[pack][i]);
        });
        return warp_sum(sum) / width;
    };
    const float mean = mean_of([](float value) { return value; });
    const float scale = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + epsilon);
    each([&](int pack, int column, size_t index) {
        const Values weights = Values::at(weight + column), biases = Values::at(bias + column);
        Values result;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            result.values[i] = narrow(fmaf((values[pack][i] - mean) * scale, weights[i], biases[i]));
        }
        result.store(output + index);
    });
}

// One thread per pack of `output`, whose rows are half as long as those of `halves`.
extern "C" __global__ void __launch_bounds__(THREADS)
geglu(const Values* halves, u32 packs, u32 row_packs, Values* output) {
    begin();
    const u32 pack = blockIdx.x * THREADS + threadIdx.x;
    if (pack >= packs) return;
    const size_t index = (size_t)pack + pack / row_packs * row_packs;
    const Values values = halves[index], gates = halves[index + row_packs];
    Values result;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        result.values[i] = narrow(values[i] * (0.5f * gates[i] * (1.f + erff(gates[i] * 0.70710678f))));
    }
    output[pack] = result;
}

// One thread per pack. `shortcut` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
add_bias(Values* hidden, const Values* bias, const Values* shortcut, u32 packs, u32 row_packs) {
    begin();
    const u32 pack = blockIdx.x * THREADS + threadIdx.x;
    if (pack >= packs) return;
    Values values = hidden[pack];
    const Values biases = bias[pack % row_packs], others = shortcut ? shortcut[pack] : Values{};
#pragma unroll
    for (int i = 0; i < PACK; i++) values.values[i] = narrow(values[i] + biases[i] + others[i]);
    hidden[pack] = values;
}
