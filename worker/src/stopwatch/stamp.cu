// Records the card's clock in stream order, so that it also works inside a graph.

#include "common.cuh"

// `mod.rs` describes the log.
enum Moment { BEGIN, END, ENTER, LEAVE };

extern "C" __global__ void stamp(long long* log, int moment, long long label) {
    await_inputs();
    const long long now = nanoseconds();
    if (moment == BEGIN) {
        log[0] = 0;
        log[1] = now;
    } else if (moment == END) {
        log[2] = now;
    } else if (log[0] < MAX_EXCHANGES) {
        long long* entry = log + 3 + 3 * log[0];
        if (moment == ENTER) {
            entry[0] = label;
            entry[1] = now;
        } else {
            entry[2] = now;
            log[0] += 1;
        }
    }
}
