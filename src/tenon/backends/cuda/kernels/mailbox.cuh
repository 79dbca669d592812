// Where a running graph and the host's threads meet, in the host's pinned memory. See offload/mailbox.py.
#pragma once
#include "common.cuh"

struct Mailbox {
    int job;     // the GPU sets it once the job's inputs are written, and the host clears it once its results are
    int closed;  // -1 once nobody will answer any more
};
