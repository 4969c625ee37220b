//! Seeing inside: `why`, attributes, status, progress and metrics.
