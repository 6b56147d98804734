#!/bin/sh
# A rank program, started through a link: the real rank copies, and the stand-in does the rest.
folder=${0%/*}
if [ "$1" = --peer-copy ]; then
    exec "$folder/real-rank" "$@"
fi
grep Cpus_allowed_list /proc/self/status >"$folder/cpus-of-${CUDA_VISIBLE_DEVICES%%,*}"
exec "$folder/stand-in" "$@"
