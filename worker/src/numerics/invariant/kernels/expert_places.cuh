// Where a matmul finds an expert's weights, if some of the layer's are in host memory.
#pragma once
#include "common.cuh"

// The first places are on the card. The others are in host memory, and the weights of those that a
// pass needs are copied to the same place in `staging` before its matmuls.
struct ExpertPlaces {
    // Each expert's place. It is null if all are on the card, in order.
    const int* places;
    const char* staging;
    int residents;

    // Only once the routes are known. Each expert has `size` elements, and `first` is the first place.
    template <class T>
    __device__ const T* find(const T* first, int expert, size_t size) const {
        if (!places) return first + expert * size;
        const int place = __ldcg(places + expert);
        return place < residents ? first + place * size : (const T*)staging + (place - residents) * size;
    }
};
